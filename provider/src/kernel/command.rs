//! One uverbs ioctl, built on the stack. It borrows every buffer that it points to.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use nix::errno::Errno;

use super::Kernel;
use crate::abi::Plain;
use crate::abi::sys::{self, *};
use crate::error::Result;

/// More than any method here has, which is twelve for creating a QP.
const MAX_ATTRIBUTES: usize = 16;

nix::ioctl_readwrite!(uverbs_ioctl, RDMA_IOCTL_MAGIC, 1, ib_uverbs_ioctl_hdr);

#[repr(C)]
pub struct Command<'a> {
    header: ib_uverbs_ioctl_hdr,
    attributes: [MaybeUninit<ib_uverbs_attr>; MAX_ATTRIBUTES],
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Command<'a> {
    pub fn new(object: sys::uverbs_default_objects, method: u32) -> Self {
        let header = ib_uverbs_ioctl_hdr {
            object_id: object as u16,
            method_id: method as u16,
            ..Default::default()
        };
        Self {
            header,
            attributes: [MaybeUninit::uninit(); MAX_ATTRIBUTES],
            buffers: PhantomData,
        }
    }

    /// A command that has no ioctl method of its own.
    pub fn invoke(command: u32, request: &'a impl Plain, response: &'a mut impl Plain) -> Self {
        let mut this = Self::new(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE);
        this.value(UVERBS_ATTR_WRITE_CMD, u64::from(command))
            .input(UVERBS_ATTR_CORE_IN, request)
            .output(UVERBS_ATTR_CORE_OUT, response);
        this
    }

    fn push(&mut self, id: u32, length: usize, data: u64) -> &mut Self {
        self.attributes[usize::from(self.header.num_attrs)].write(ib_uverbs_attr {
            attr_id: id as u16,
            // Too long a buffer is understated, never overstated.
            len: length.min(u16::MAX.into()) as u16,
            flags: UVERBS_ATTR_F_MANDATORY as u16,
            attr_data: Default::default(),
            __bindgen_anon_1: ib_uverbs_attr__bindgen_ty_2 { data },
        });
        self.header.num_attrs += 1;
        self
    }

    /// The handle of an object or a descriptor.
    pub fn handle(&mut self, id: u32, handle: impl Into<i64>) -> &mut Self {
        self.push(id, 0, handle.into() as u64)
    }

    pub fn optional_handle(&mut self, id: u32, handle: Option<impl Into<i64>>) -> &mut Self {
        match handle {
            Some(handle) => self.handle(id, handle),
            None => self,
        }
    }

    /// An input of up to eight bytes, which travels in the attribute itself.
    pub fn value<T: Plain>(&mut self, id: u32, value: T) -> &mut Self {
        const { assert!(size_of::<T>() <= size_of::<u64>()) };
        self.bytes(id, std::slice::from_ref(&value))
    }

    pub fn input<T: Plain>(&mut self, id: u32, input: &'a T) -> &mut Self {
        self.input_list(id, std::slice::from_ref(input))
    }

    pub fn input_list<T: Plain>(&mut self, id: u32, input: &'a [T]) -> &mut Self {
        self.bytes(id, input)
    }

    /// Keeps a pointer to `input` if that is longer than eight bytes.
    fn bytes<T: Plain>(&mut self, id: u32, input: &[T]) -> &mut Self {
        let mut data = 0_u64;
        match size_of_val(input) {
            0 => self,
            length @ 1..=8 => {
                // SAFETY: `length` bytes fit both sides, and `Plain` has no padding.
                unsafe {
                    (&raw mut data)
                        .cast::<u8>()
                        .copy_from(input.as_ptr().cast(), length)
                };
                self.push(id, length, data)
            }
            length => self.push(id, length, input.as_ptr().expose_provenance() as u64),
        }
    }

    pub fn output<T: Plain>(&mut self, id: u32, output: &'a mut T) -> &mut Self {
        self.output_list(id, std::slice::from_mut(output))
    }

    pub fn output_list<T: Plain>(&mut self, id: u32, output: &'a mut [T]) -> &mut Self {
        match size_of_val(output) {
            0 => self,
            length => self.push(id, length, output.as_mut_ptr().expose_provenance() as u64),
        }
    }

    /// The driver's own input, when that is the address of a buffer for it to fill.
    pub fn output_by_address<T: Plain>(&mut self, id: u32, output: &'a mut T) -> &mut Self {
        match size_of::<T>() {
            0 => self,
            _ => self.value(id, std::ptr::from_mut(output).expose_provenance() as u64),
        }
    }

    pub fn run(&mut self, kernel: Kernel) -> Result<()> {
        let attributes = usize::from(self.header.num_attrs) * size_of::<ib_uverbs_attr>();
        self.header.length = (size_of::<ib_uverbs_ioctl_hdr>() + attributes) as u16;
        self.header.driver_id = kernel.driver_id;
        loop {
            // SAFETY: the header counts only attributes that were written, each points to a
            // buffer that is still borrowed, and any bytes are valid in the outputs.
            match unsafe { uverbs_ioctl(kernel.fd, std::ptr::from_mut(self).cast()) } {
                Ok(_) => return Ok(()),
                Err(Errno::EINTR) => {}
                // The kernel has no such method, which verbs report as an unsupported operation.
                Err(Errno::EPROTONOSUPPORT) => return Err(Errno::EOPNOTSUPP.into()),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Runs a method whose attribute `id` receives the handle of a new object.
    pub fn create(&mut self, kernel: Kernel, id: u32) -> Result<u32> {
        let index = usize::from(self.header.num_attrs);
        self.handle(id, 0).run(kernel)?;
        // SAFETY: `handle` wrote this attribute, and both members of the union are integers.
        Ok(unsafe {
            self.attributes[index]
                .assume_init_ref()
                .__bindgen_anon_1
                .data
        } as u32)
    }
}

impl Kernel {
    /// Runs a command that carries no driver data.
    pub(super) fn invoke<R: Plain + Default>(
        self,
        command: u32,
        request: &impl Plain,
    ) -> Result<R> {
        let mut response = R::default();
        Command::invoke(command, request, &mut response).run(self)?;
        Ok(response)
    }
}
