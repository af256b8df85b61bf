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

pub fn reg_mr(region: &Region, errno: Errno) -> Option<String> {
    let Region {
        addr,
        length,
        iova,
        access,
        ..
    } = *region;
    let writes_remotely = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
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
        Errno::EFAULT => format!(
            "{length} bytes at {addr:#x} are not all mapped, or are read-only and the access allows writing"
        ),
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
