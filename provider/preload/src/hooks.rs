//! The functions of libc that this library stands in front of. Each passes on whatever is not
//! about the device.
#![allow(unsafe_code)]
#![allow(clippy::missing_safety_doc, reason = "each has libc's own contract")]

use std::ffi::{CStr, VaList, c_char, c_int, c_uint, c_ulong, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};

use libc::mode_t;
use rustix::io::{Errno, Result};

use crate::file::{File, Kind};
use crate::next::Next;
use crate::path::{self, Target};
use crate::{cm, space, verbs};

type CPath = *const c_char;
type Pointer = *mut c_void;
type Stat = *mut libc::stat;

/// Defines each function under all of its names. In its body, `$next` is libc's.
/// A name after a semicolon stands for the variadic arguments.
macro_rules! hooks {
    ($([$($name:ident),+] $arguments:tt -> $result:ty = |$next:ident| $body:expr;)*) => {
        $($(hooks!(@one $name $arguments $result, $next, $body);)+)*

        pub fn find_originals() {
            $($($name::NEXT.address();)+)*
        }
    };
    (@one $name:ident ($($argument:ident: $type:ty),* $(; $rest:ident)?)
        $result:ty, $next:ident, $body:expr) => {
        mod $name {
            pub static NEXT: super::Next = super::Next::new(concat!(stringify!($name), "\0"));
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),* $(, mut $rest: ...)?) -> $result {
            let Some(original) = $name::NEXT.address() else {
                return fail(Errno::NOSYS);
            };
            // SAFETY: libc's function has this signature, and the caller keeps its contract.
            unsafe {
                let $next: unsafe extern "C" fn($($type),* $(, $rest: ...)?) -> $result =
                    std::mem::transmute(original);
                $body
            }
        }
    };
}

hooks! {
    [open, open64] (path: CPath, flags: c_int; rest) -> c_int =
        |next| open_path(path, flags, |path| next(path, flags, mode(flags, &mut rest)));
    [__open_2, __open64_2] (path: CPath, flags: c_int) -> c_int =
        |next| open_path(path, flags, |path| next(path, flags));
    [openat, openat64] (at: c_int, path: CPath, flags: c_int; rest) -> c_int =
        |next| open_path(path, flags, |path| next(at, path, flags, mode(flags, &mut rest)));
    [__openat_2, __openat64_2] (at: c_int, path: CPath, flags: c_int) -> c_int =
        |next| open_path(path, flags, |path| next(at, path, flags));

    [stat, stat64, lstat, lstat64] (path: CPath, status: Stat) -> c_int =
        |next| stat_path(-1, path, status, |path| next(path, status));
    [fstat, fstat64] (fd: c_int, status: Stat) -> c_int =
        |next| stat_path(fd, c"".as_ptr(), status, |_| next(fd, status));
    [fstatat, fstatat64] (at: c_int, path: CPath, status: Stat, flags: c_int) -> c_int =
        |next| stat_path(at, path, status, |path| next(at, path, status, flags));
    [statx] (at: c_int, path: CPath, flags: c_int, mask: c_uint, status: *mut libc::statx) -> c_int =
        |next| stat_path(at, path, status, |path| next(at, path, flags, mask, status));

    // What programs built before glibc 2.33 call, such as conda's.
    [__xstat, __xstat64, __lxstat, __lxstat64] (abi: c_int, path: CPath, status: Stat) -> c_int =
        |next| stat_path(-1, path, status, |path| next(abi, path, status));
    [__fxstat, __fxstat64] (abi: c_int, fd: c_int, status: Stat) -> c_int =
        |next| stat_path(fd, c"".as_ptr(), status, |_| next(abi, fd, status));
    [__fxstatat, __fxstatat64]
        (abi: c_int, at: c_int, path: CPath, status: Stat, flags: c_int) -> c_int =
        |next| stat_path(at, path, status, |path| next(abi, at, path, status, flags));

    [access, eaccess, euidaccess] (path: CPath, mode: c_int) -> c_int =
        |next| redirect(path, |path| next(path, mode));
    [faccessat] (at: c_int, path: CPath, mode: c_int, flags: c_int) -> c_int =
        |next| redirect(path, |path| next(at, path, mode, flags));
    [fopen, fopen64] (path: CPath, mode: CPath) -> Pointer =
        |next| redirect(path, |path| next(path, mode));
    [opendir] (path: CPath) -> Pointer =
        |next| redirect(path, |path| next(path));
    [scandir, scandir64] (path: CPath, list: Pointer, filter: Pointer, order: Pointer) -> c_int =
        |next| redirect(path, |path| next(path, list, filter, order));
    [chdir] (path: CPath) -> c_int =
        |next| redirect(path, |path| next(path));
    [readlink, listxattr, llistxattr] (path: CPath, buffer: Pointer, size: usize) -> isize =
        |next| redirect(path, |path| next(path, buffer, size));
    [getxattr, lgetxattr] (path: CPath, name: CPath, value: Pointer, size: usize) -> isize =
        |next| redirect(path, |path| next(path, name, value, size));

    // Refused this, libibverbs and librdmacm read /sys.
    [socket] (family: c_int, style: c_int, protocol: c_int) -> c_int =
        |next| match (family, protocol) {
            (libc::AF_NETLINK, libc::NETLINK_RDMA) => fail(Errno::PROTONOSUPPORT),
            _ => next(family, style, protocol),
        };

    // Like libc's, this and `prctl` take their arguments' registers whether or not they were set.
    [ioctl] (fd: c_int, request: c_ulong; rest) -> c_int =
        |next| {
            let argument: Pointer = rest.next_arg();
            match (request as u32 == verbs::IOCTL).then(|| device_file(fd)).flatten() {
                Some(file) if file.kind == Kind::Verbs => {
                    finish(verbs::ioctl(file, argument.cast()).map(|()| 0))
                }
                _ => next(fd, request, argument),
            }
        };

    [write] (fd: c_int, bytes: *const c_void, length: usize) -> isize =
        |next| match cm::as_command(bytes.cast(), length)
            .and_then(|command| Some((command, device_file(fd)?)))
        {
            Some((command, file)) if file.kind == Kind::Cm => {
                finish(cm::write(file, command).map(|()| length as isize))
            }
            _ => next(fd, bytes, length),
        };

    [close] (fd: c_int) -> c_int =
        |next| {
            let device = crate::open::device_behind(|| device_file(fd));
            let result = next(fd);
            if let (Some(device), 0) = (device, result) {
                crate::open::await_release(&device);
            }
            result
        };

    [prctl] (option: c_int; rest) -> c_int =
        |next| {
            let [a, b, c, d]: [c_ulong; 4] = std::array::from_fn(|_| rest.next_arg());
            let result = next(option, a, b, c, d);
            if option == libc::PR_SET_PTRACER && result == 0 {
                space::tracer_changed(a != 0);
            }
            result
        };
}

/// AddressSanitizer refuses to start behind a preload. This holds whatever `ASAN_OPTIONS` is.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> CPath {
    c"verify_asan_link_order=0".as_ptr()
}

/// What a function of libc returns when it fails.
trait Failure {
    const FAILURE: Self;
}

impl Failure for c_int {
    const FAILURE: Self = -1;
}

impl Failure for isize {
    const FAILURE: Self = -1;
}

impl Failure for Pointer {
    const FAILURE: Self = std::ptr::null_mut();
}

fn fail<T: Failure>(errno: Errno) -> T {
    // SAFETY: this thread's own `errno`.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
    T::FAILURE
}

fn finish<T: Failure>(result: Result<T>) -> T {
    result.unwrap_or_else(fail)
}

/// # Safety
///
/// The result is used only during the call that was given `fd`.
unsafe fn device_file<'a>(fd: c_int) -> Option<File<'a>> {
    // SAFETY: the caller's promise. If it is closed, it is not recognised.
    File::recognise((fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?)
}

/// # Safety
///
/// Here and below, `path` is null or a C string.
unsafe fn text<'a>(path: CPath) -> &'a CStr {
    // SAFETY: the caller's promise.
    unsafe { path.as_ref().map_or(c"", |_| CStr::from_ptr(path)) }
}

/// Calls `next` with the path, or with its stand-in.
unsafe fn redirect<T: Failure>(path: CPath, next: impl FnOnce(CPath) -> T) -> T {
    // SAFETY: the caller's promise.
    let name = unsafe { text(path) };
    match path::target(name) {
        None => next(path),
        Some(target) => through_stand_in(name, target, next),
    }
}

/// Apart from `redirect`, so that other paths do not pay for its stack.
#[cold]
fn through_stand_in<T: Failure>(name: &CStr, target: Target, next: impl FnOnce(CPath) -> T) -> T {
    if matches!(target, Target::CmClass) {
        cm::expect_commands();
    }
    finish(path::stand_in(name).map(|stand_in| next(stand_in.as_ptr())))
}

/// The mode of the file that an `open` creates. Other calls are not given one.
unsafe fn mode(flags: c_int, rest: &mut VaList) -> mode_t {
    if flags & libc::O_CREAT == 0 && flags & libc::O_TMPFILE != libc::O_TMPFILE {
        return 0;
    }
    // SAFETY: with these flags, `open`'s caller must pass it.
    unsafe { rest.next_arg() }
}

unsafe fn open_path(path: CPath, flags: c_int, next: impl FnOnce(CPath) -> c_int) -> c_int {
    // SAFETY: the caller's promise.
    match path::target(unsafe { text(path) }) {
        None => next(path),
        Some(Target::Device(kind)) if flags & (libc::O_PATH | libc::O_DIRECTORY) == 0 => {
            if kind == Kind::Cm {
                cm::expect_commands();
            }
            finish(crate::open::open(kind, flags).map(IntoRawFd::into_raw_fd))
        }
        // SAFETY: the caller's promise.
        Some(_) => unsafe { redirect(path, next) },
    }
}

/// A file's status, in either of its forms.
trait Status {
    fn is_socket(&self) -> bool;
    fn make_device(&mut self, number: (u32, u32));
}

const DEVICE_MODE: mode_t = libc::S_IFCHR | 0o600;

impl Status for libc::stat {
    fn is_socket(&self) -> bool {
        self.st_mode & libc::S_IFMT == libc::S_IFSOCK
    }

    fn make_device(&mut self, (major, minor): (u32, u32)) {
        (self.st_mode, self.st_rdev) = (DEVICE_MODE, libc::makedev(major, minor));
    }
}

impl Status for libc::statx {
    fn is_socket(&self) -> bool {
        mode_t::from(self.stx_mode) & libc::S_IFMT == libc::S_IFSOCK
    }

    fn make_device(&mut self, number: (u32, u32)) {
        self.stx_mode = DEVICE_MODE as u16;
        (self.stx_rdev_major, self.stx_rdev_minor) = number;
    }
}

/// Shows a device's path, or with an empty path the device file `fd`, as a character device.
///
/// # Safety
///
/// `next` fills `status` when it returns zero.
unsafe fn stat_path(
    fd: c_int,
    path: CPath,
    status: *mut impl Status,
    next: impl FnOnce(CPath) -> c_int,
) -> c_int {
    // SAFETY: the caller's promises.
    unsafe {
        let result = redirect(path, next);
        if result == 0 {
            let kind = match path::target(text(path)) {
                Some(Target::Device(kind)) => Some(kind),
                _ if text(path).is_empty() && (*status).is_socket() => {
                    device_file(fd).map(|file| file.kind)
                }
                _ => None,
            };
            if let Some(kind) = kind {
                (*status).make_device(kind.number());
            }
        }
        result
    }
}
