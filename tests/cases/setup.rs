//! The `ferroce` command and the packages, on guests where nothing is set up.
//! The cases' bodies are functions in the scripts of `tests/setup`.

use ferroce_tests::{Case, Guest, Release, Result, ensure, host};
use std::process::Command;
use std::sync::OnceLock;

pub fn cases() -> Vec<Case> {
    let devices = [
        "add_is_usable_at_once",
        "failures_save_nothing",
        "stop_and_start_keep_names",
        "remove_names_the_holders",
        "commands_at_once_lose_nothing",
        "hand_edits_are_forgiven",
        "renamed_interface_is_saved_once",
        "labels_and_altnames_count",
        "remove_takes_one_device_or_none",
        "unreadable_list_blocks_only_changes",
        "list_keeps_its_owner_and_acl",
        "full_disk_is_an_error",
        "rxe_cfg_is_as_the_guides_say",
    ];
    let troubles = [
        "none",
        "no_module",
        "rhel_without_rxe",
        "dummy_module",
        "veth_pair",
        "gone_after_reboot",
        "dead_gid",
        "interface_down_or_bare",
        "small_link_mtu",
        "low_locked_memory",
        "closed_or_missing_node",
        "no_provider",
        "stock_loads_first",
        "future_libibverbs",
    ];
    let provider = [
        "run_needs_nothing_installed",
        "direct_device_beside_the_kernels",
        "enable_and_disable",
    ];
    let areas = [
        ("devices", &devices[..]),
        ("troubles", &troubles),
        ("provider", &provider),
    ];
    let mut cases = Vec::new();
    for (area, names) in areas {
        cases.extend(
            names
                .iter()
                .map(|name| case(area, name).quick_on(&[Release::Debian12])),
        );
    }
    cases.extend([
        case("troubles", "network_namespace").quick_on(&[Release::Debian12]),
        case("devices", "siw_is_covered")
            .siw()
            .on(&[Release::Debian12, Release::Debian13]),
        with_packages("deb").quick_on(&[Release::Debian12]).on(&[
            Release::Debian12,
            Release::Debian13,
            Release::Sid,
        ]),
        with_packages("rpm_package").on(&[Release::Debian13]),
        Case::new("setup::provider::reboot", reboot)
            .systemd()
            .deadline(600),
        Case::host("setup::lintian", lintian).slow(),
        Case::host("setup::make_install", make_install),
        Case::host("setup::unpacked_deb", unpacked_deb),
        Case::host("setup::cargo_install", cargo_install).slow(),
        Case::host("setup::ci_recipe", ci_recipe).slow(),
    ]);
    cases
}

/// A script that runs `commands` with the functions of one of the scripts.
pub fn script(area: &str, commands: &str) -> String {
    format!(". /repo/tests/setup/common.sh; . /repo/tests/setup/{area}.sh\n{commands}")
}

fn case(area: &str, name: &str) -> Case {
    let body = script(area, &format!("fresh; ({name}); fresh"));
    Case::script(format!("setup::{area}::{name}"), body)
        .bare()
        .deadline(300)
}

/// Runs a bash script in the checkout, with `$WORK` an empty folder.
pub fn on_host(script: &str) -> Result<String> {
    let work = tempfile::tempdir()?;
    let mut bash = Command::new("timeout");
    bash.args(["1500", "bash", "-Eeuo", "pipefail", "-c"]);
    bash.arg(format!(
        "trap 'echo \"failed: $BASH_COMMAND\" >&2' ERR; . tests/setup/common.sh\n{script}"
    ));
    host::stdout_of(
        bash.env("WORK", work.path())
            .env("BUILD", host::target())
            .current_dir(host::repo()),
    )
}

fn build_packages() -> Result<()> {
    static BUILT: OnceLock<bool> = OnceLock::new();
    let make = r#"rm -rf "$BUILD/dist"; make -s packages DIST="$BUILD/dist""#;
    ensure!(
        *BUILT.get_or_init(|| on_host(make).is_ok()),
        "make packages failed"
    );
    Ok(())
}

fn with_packages(name: &'static str) -> Case {
    let body = move |guest: &mut Guest| {
        build_packages()?;
        guest
            .run(&script("provider", &format!("fresh; {name}")))
            .map(drop)
    };
    Case::new(format!("setup::provider::{name}"), body)
        .bare()
        .spoils_guest()
        .deadline(600)
}

fn reboot(guest: &mut Guest) -> Result<()> {
    build_packages()?;
    guest.run(&script("provider", "before_reboot"))?;
    guest.reboot()?;
    guest.run(&script("provider", "after_reboot")).map(drop)
}

fn lintian() -> Result<()> {
    build_packages()?;
    on_host(r#"tests/need lintian; lintian --allow-root --fail-on error "$BUILD"/dist/*.deb"#)
        .map(drop)
}

fn make_install() -> Result<()> {
    on_host(
        r#"root="$WORK/staged here"
        make -s install DESTDIR="$root" PREFIX=/opt/f
        FERROCE_CACHE=$WORK/cache "$root/opt/f/bin/ferroce" doctor --direct
        grep -x 'ExecStart=/opt/f/bin/ferroce start --boot' "$root/opt/f/lib/systemd/system/ferroce.service"
        grep -F 'ferroce add eth0' "$root/opt/f/share/man/man1/ferroce-add.1"
        grep -F -- --gid-index "$root/opt/f/share/bash-completion/completions/ferroce"
        same "$(find "$root" ! -type d ! -path "$root/opt/f/*")" ''
        make -s uninstall DESTDIR="$root" PREFIX=/opt/f
        same "$(find "$root" ! -type d)" ''"#,
    )
    .map(drop)
}

/// Runs rping with `$ferroce`, from a folder and a home that hold nothing else.
const RPING: &str = r#"
mkdir "$WORK/elsewhere" && cd "$WORK/elsewhere"
env -i HOME="$PWD" WORK="$PWD" PATH=/usr/bin:/bin FERROCE_LOG=info LD_PRELOAD="$BUILD/guest/announce_listen.so" \
    "$ferroce" run --private -- bash -ec 'rping -s -C 3 -V &
        until [[ -e listening ]]; do kill -0 $!; sleep 0.1; done
        rping -c -a 127.0.0.1 -C 3 -V -v; wait $!' >said 2>&1 || fail "$(<said)"
said 'is served by ferroce' rdma-ping-2
"#;

fn unpacked_deb() -> Result<()> {
    build_packages()?;
    let unpack =
        r#"dpkg-deb -x "$BUILD"/dist/*.deb "$WORK/root"; ferroce=$WORK/root/usr/bin/ferroce"#;
    on_host(&[unpack, RPING].concat()).map(drop)
}

/// From the last commit. Cargo's own checkout and its build are deleted too.
fn cargo_install() -> Result<()> {
    let install = r#"git clone --quiet . "$WORK/clone"
        cd "$WORK"
        mkdir cargo
        for shared in "${CARGO_HOME:-$HOME/.cargo}"/{registry,config.toml}; do [[ ! -e $shared ]] || ln -s "$shared" cargo; done
        CARGO_HOME=$WORK/cargo cargo install --quiet --locked --git "file://$WORK/clone" --root "$WORK" --target-dir built
        rm -rf clone cargo built
        ferroce=$WORK/bin/ferroce"#;
    on_host(&[install, RPING].concat()).map(drop)
}

/// The commands of the manual's page, with this checkout's last commit to clone.
fn ci_recipe() -> Result<()> {
    on_host(
        r#"sed -n '/^## In a CI job/,/^```$/p' docs/run.md | sed '1,/^```sh/d; $d' >"$WORK/recipe"
        tests/need $(sed -n 's/^sudo apt-get install -y //p' "$WORK/recipe")
        cp tests/setup/hello.c "$WORK"
        export FERROCE_URL=$PWD FERROCE_CACHE=$WORK/cache
        unset CARGO_TARGET_DIR
        cd "$WORK"
        exits 0 bash -ec "$(grep -v '^sudo ' recipe)"
        said 'hello over rxe0'"#,
    )
    .map(drop)
}
