//! Works out why the kernel refused a verb, or what a completion's status means. All of it runs
//! only when the log is on, after the failure, and changes nothing.

mod completion;
mod device;
mod history;
mod limits;
mod memory;
mod transition;
mod users;

use std::net::Ipv6Addr;

pub use completion::{Circumstances, IWARP_DOES_NOT_RETRY, key_fault};
pub use device::{Device, address, port};
pub use history::History;
pub use limits::{create_cq, create_qp, srq};
pub use memory::reg_mr;
pub use transition::modify_qp;
pub use users::{NO_USERS, Use, User, Users};

use crate::abi::sys::{IBV_QPT_UD, ibv_qp_type};
use crate::error::{Errno, Error};
use crate::kernel::Object;

pub fn destroy(object: Object, users: &Users, errno: Errno) -> Option<String> {
    if let Some(named) = users.still_in_use().filter(|_| errno == Errno::EBUSY) {
        return Some(named);
    }
    let cause = match (object, errno) {
        (Object::Pd, Errno::EBUSY) => {
            "an object that was made through another import of it still uses it"
        }
        (Object::Cq | Object::Srq, Errno::EBUSY) => "a QP still uses it; destroy the QP first",
        (Object::Qp, Errno::EBUSY) => "it is still attached to a multicast group; detach it first",
        (Object::Mr, Errno::EBUSY) => "a memory window is still bound to it; unbind that first",
        (_, Errno::ENOENT | Errno::EINVAL) => {
            "the kernel has no such object; was its handle overwritten, or was it destroyed through another import?"
        }
        _ => return None,
    };
    Some(cause.into())
}

#[cold]
pub fn full_queue(error: Error, field: &str, capacity: u32) -> Error {
    error.explain(|errno| {
        (errno == Errno::ENOMEM)
            .then(|| format!("the queue is full: {field} is {capacity}; wait for completions"))
    })
}

pub fn attach_multicast(qp_type: ibv_qp_type, gid: [u8; 16], errno: Errno) -> Option<String> {
    (errno == Errno::EINVAL).then(|| match qp_type {
        IBV_QPT_UD => format!(
            "{} must be a multicast GID, and the QP past RESET",
            Ipv6Addr::from(gid)
        ),
        _ => "only a UD QP can join a multicast group".into(),
    })
}

pub fn detach_multicast(errno: Errno) -> Option<String> {
    (errno == Errno::EINVAL).then(|| "the QP is not attached to this GID and LID".into())
}
