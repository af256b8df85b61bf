//! Runs scripts on a direct device of their own, on the host or in a guest.

use crate::{Guest, Output, host};
use anyhow::{Context, Result};
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use tempfile::TempDir;

/// `nobody` may be unable to reach the checkout, so the host gets a copy of what a guest mounts.
const STAGE: &str = r#"
mkdir -p build/release build/guest repo/tests
cp -P "$1"/release/{ferroce,libferroce*.so} build/release
find "$1/guest" -maxdepth 1 -type f -executable -exec cp -t build/guest {} +
cp -r "$2"/tests/{guest,setup} repo/tests
chmod -R a+rX .
"#;
/// Ends with the whole process group, so that nothing that the script started is left.
const RUN: &str = r#"repo/tests/guest/direct "$1"; echo $? >status; kill -KILL 0"#;

/// Where a script runs. See `tests/guest/direct` for what it is given.
pub enum Direct<'a> {
    /// With the time that each script has.
    Host(Duration),
    Guest(&'a mut Guest),
}

impl Direct<'_> {
    /// Runs a bash script that must succeed.
    pub fn run(&mut self, script: &str) -> Result<Output> {
        self.try_run(script)?.success()
    }

    /// Runs a script whose status the caller judges.
    pub fn try_run(&mut self, script: &str) -> Result<Output> {
        match self {
            Self::Host(time) => on_host(script, *time),
            Self::Guest(guest) => {
                let script = shlex::try_quote(script)?;
                guest.try_run(&format!("exec /repo/tests/guest/direct {script}"))
            }
        }
    }
}

fn on_host(script: &str, time: Duration) -> Result<Output> {
    let root = TempDir::with_prefix("ferroce-direct-")?;
    fs::set_permissions(&root, PermissionsExt::from_mode(0o755))?;
    let mut stage = Command::new("bash");
    stage.args(["-ec", STAGE, "stage"]).current_dir(&root);
    host::stdout_of(stage.arg(host::target()).arg(host::repo()))?;

    let free_port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let file = |name| root.path().join(name);
    Command::new("timeout")
        .args(["--signal=KILL", &time.as_secs().to_string()])
        .args(["bash", "-c", RUN, "run", script])
        .current_dir(&root)
        .env("ROOT", root.path())
        .env("TMPDIR", root.path())
        .env("PORT", free_port.to_string())
        .envs([("ADDR", "127.0.0.1"), ("PEER", "127.0.0.1")])
        .stdin(Stdio::null())
        .stdout(File::create(file("out"))?)
        .stderr(File::create(file("err"))?)
        .process_group(0)
        .status()?;

    let read = |name| fs::read(file(name)).map(|bytes| String::from_utf8_lossy(&bytes).into());
    let mut output = Output {
        status: -1,
        stdout: read("out")?,
        stderr: read("err")?,
    };
    let status: String =
        read("status").with_context(|| format!("the deadline passed; {output}"))?;
    output.status = status.trim().parse()?;
    Ok(output)
}
