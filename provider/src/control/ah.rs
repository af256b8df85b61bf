//! Address handles.

use std::fmt;
use std::net::Ipv6Addr;

use triomphe::Arc;

use super::object::{Public, build};
use super::pd::Pd;
use super::query::copy_fields;
use crate::abi::sys::*;
use crate::driver::{Address, Driver};
use crate::error::Result;
use crate::explain::{self, Use, User};
use crate::kernel::Object;
use crate::library::gid_bytes;

/// The fields before `pd` lie at the same offsets for every driver.
#[repr(C)]
pub struct Ah<D> {
    public: Public<ibv_ah>,
    pub address: Address,
    pd: Arc<Pd<D>>,
    _use: Use,
    destination: Ipv6Addr,
}

impl<D: Driver> Ah<D> {
    pub fn create(pd: &Arc<Pd<D>>, attr: &ibv_ah_attr) -> Result<Arc<Self>> {
        let context = &pd.context;
        let mut request = ib_uverbs_ah_attr::default();
        copy_fields!(attr => request; dlid, sl, src_path_bits, static_rate, is_global, port_num);
        copy_fields!(attr.grh => request.grh; flow_label, sgid_index, hop_limit, traffic_class);
        request.grh.dgid = gid_bytes(&attr.grh.dgid);
        build(|_| {
            let (ah, number) =
                (context.kernel.create_ah(pd.handle(), request)).map_err(|error| {
                    error.explain(|errno| explain::address(&context.device, attr, errno))
                })?;
            let address = D::address(number, &request, || {
                context.library.resolve(context.open, attr)
            })?;
            let handle = ah.keep();
            let public = Public::new(ibv_ah {
                context: context.public(),
                pd: pd.public.pointer(),
                handle,
            });
            Ok(Self {
                public,
                address,
                pd: pd.clone(),
                _use: pd.users.add(User::Ah(handle)),
                destination: request.grh.dgid.into(),
            })
        })
    }

    pub fn destroy(&self) -> Result<()> {
        self.pd
            .context
            .destroy(Object::Ah, self.public.handle())
            .map(drop)
    }
}

impl<D> fmt::Display for Ah<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AH {} for {}", self.public.handle(), self.destination)
    }
}
