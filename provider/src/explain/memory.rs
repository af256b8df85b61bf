//! Why memory could not be registered.

use crate::abi::sys::*;
use crate::error::Errno;
use crate::kernel::{Region, locked_memory_limit};

/// What the process has pinned already, in KiB.
fn pinned_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status
        .lines()
        .find_map(|line| line.strip_prefix("VmPin:"))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

/// What `/proc/self/maps` shows to be wrong with a range that the kernel could not pin.
fn mapping_fault(region: &Region, errno: Errno) -> Option<String> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let (mut next, end) = (region.addr, region.addr.checked_add(region.length)?);
    let (writes, mut file) = (region.access & Region::WRITING != 0, None);
    for line in maps.lines() {
        // The range, the permissions, the offset, the device, the inode and the path.
        let mut fields = line.splitn(6, ' ');
        let (from, to) = fields.next()?.split_once('-')?;
        let [from, to] = [from, to].map(|bound| u64::from_str_radix(bound, 16).unwrap_or(0));
        if next >= end || from > next {
            break;
        } else if to <= next {
            continue;
        }
        let (permissions, path) = (fields.next()?, fields.nth(3).unwrap_or_default().trim());
        if writes && !permissions.contains('w') {
            return Some(format!(
                "the memory at {next:#x} is read-only, and the access allows writing"
            ));
        } else if permissions.starts_with("--") {
            return Some(format!("the memory at {next:#x} is mapped with PROT_NONE"));
        } else if permissions.ends_with('s') && path.starts_with('/') {
            file.get_or_insert(path);
        }
        next = to;
    }
    if next < end {
        return Some(format!("nothing is mapped at {next:#x}"));
    }
    let which = match errno {
        Errno::EFAULT => {
            "a file mapping cannot be pinned if it is shared and writable, or past the file's end"
        }
        _ => "a file mapping cannot be pinned on a DAX file system",
    };
    Some(format!(
        "the range maps {}: {which}; use a file on tmpfs, or IBV_ACCESS_ON_DEMAND",
        file?
    ))
}

pub fn reg_mr(region: &Region, errno: Errno) -> Option<String> {
    let Region {
        addr,
        length,
        iova,
        access,
        ..
    } = *region;
    let writes_remotely = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
    // Pinning a DAX mapping gives EOPNOTSUPP, as do rights that only some kernels have.
    let pinning_failed = errno == Errno::EFAULT
        || errno == Errno::EOPNOTSUPP
            && access & !(Region::WRITING | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING)
                == 0;
    if pinning_failed && let Some(fault) = mapping_fault(region, errno) {
        return Some(format!("cannot pin {length} bytes at {addr:#x}: {fault}"));
    }
    Some(match errno {
        Errno::ENOMEM | Errno::EPERM => {
            let limit = locked_memory_limit()?;
            format!(
                "cannot pin {length} bytes ({} KiB): the locked-memory limit is {limit} bytes ({} KiB), and {} KiB are pinned already; \
                 raise it with `ulimit -l`, memlock in /etc/security/limits.conf, or LimitMEMLOCK= in a service",
                length.div_ceil(1024),
                limit / 1024,
                pinned_kib().unwrap_or(0)
            )
        }
        Errno::EFAULT => format!("the kernel cannot pin the {length} bytes at {addr:#x}"),
        Errno::EINVAL if writes_remotely && access & IBV_ACCESS_LOCAL_WRITE == 0 => {
            "IBV_ACCESS_REMOTE_WRITE and IBV_ACCESS_REMOTE_ATOMIC need IBV_ACCESS_LOCAL_WRITE too"
                .into()
        }
        Errno::EINVAL if length == 0 => "length is 0".into(),
        Errno::EINVAL | Errno::EOPNOTSUPP if access & IBV_ACCESS_ON_DEMAND != 0 => {
            "this kernel's driver has no on-demand paging (IBV_ACCESS_ON_DEMAND) of this kind"
                .into()
        }
        Errno::EINVAL if iova != addr => format!(
            "iova {iova:#x} and the address {addr:#x} must lie at the same offset in a page"
        ),
        Errno::EINVAL | Errno::EOPNOTSUPP => {
            format!("this kernel's driver does not take access {access:#x}")
        }
        _ => return None,
    })
}
