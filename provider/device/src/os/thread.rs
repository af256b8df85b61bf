//! What `/proc` says of another process's thread.

pub struct Thread {
    /// It is on a processor, wants one, or is in a wait that no signal ends.
    pub may_be_in_a_copy: bool,
    /// Clock ticks spent outside the kernel.
    pub user_time: u64,
}

/// None if it has gone.
pub fn look_at(thread: u32) -> Option<Thread> {
    let stat = std::fs::read(format!("/proc/{thread}/task/{thread}/stat")).ok()?;
    // The name, in brackets, may hold any byte.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    let mut fields = str::from_utf8(fields).ok()?.split_whitespace();
    Some(Thread {
        may_be_in_a_copy: matches!(fields.next()?, "R" | "D"),
        user_time: fields.nth(10)?.parse().ok()?,
    })
}

pub fn threads_of(pid: i32) -> impl Iterator<Item = i32> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub fn belongs_to(thread: u32, pid: i32) -> bool {
    std::fs::exists(format!("/proc/{pid}/task/{thread}")).unwrap_or(false)
}
