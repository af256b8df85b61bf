//! `ferroce check` and `--trace`, on each kind of device.

use anyhow::Context;
use ferroce_tests::{Case, Output, Release, Result, ensure, host};
use serde_json::Value;
use std::fs;

type Runner<'a> = &'a mut dyn FnMut(&str) -> Result<Output>;

const PRELUDE: &str = r#"
PATH=${ROOT-}/build/release:$PATH
# until_reported CMD...: CMD hangs, and is ended by way of `ferroce check` once that has said why.
until_reported() {
    : >said
    "$@" 2>>said &
    await grep -q '^ferroce: error' said
    kill $!
    wait $! || true
    cat said >&2
}
"#;

/// One of `tests/programs/mistakes`.
struct Mistake {
    name: String,
    kind: String,
    traits: String,
    file: String,
    /// What happened at each, and its line.
    places: Vec<(String, usize)>,
}

fn mistakes() -> Result<Vec<Mistake>> {
    let mut all: Vec<Mistake> = Vec::new();
    for file in ["queues.c", "memory.c", "keys.c", "waits.c"] {
        let source = fs::read_to_string(host::repo().join("tests/programs/mistakes").join(file))?;
        for (line, number) in source.lines().zip(1..) {
            if let Some(rest) = line.strip_prefix("MISTAKE(") {
                let [name, kind, traits] = rest.split('"').collect::<Vec<_>>()[..] else {
                    anyhow::bail!("{file}:{number} names no kind");
                };
                all.push(Mistake {
                    name: name.trim_end_matches(", ").into(),
                    kind: kind.into(),
                    traits: traits.into(),
                    file: file.into(),
                    places: Vec::new(),
                });
            } else if let Some(((_, label), last)) = line.split_once("/* @").zip(all.last_mut()) {
                last.places
                    .push((label.trim_end_matches(" */").into(), number));
            }
        }
    }
    Ok(all)
}

impl Mistake {
    fn prove(&self, run: Runner) -> Result<()> {
        let check = format!("ferroce check --json -- mistakes {}", self.name);
        let right = run(&format!("{PRELUDE} {check} right"))?.success()?;
        let report: Value = serde_json::from_str(&right.stdout)?;
        ensure!(
            right.stderr.is_empty() && report["processes"] != 0,
            "{right}"
        );

        let hangs = self.traits.contains("HANGS");
        let ending = if hangs { "until_reported" } else { "exec" };
        let wrong = run(&format!("{PRELUDE} {ending} {check} wrong"))?;
        let report: Value =
            serde_json::from_str(&wrong.stdout).with_context(|| format!("{wrong}"))?;
        let [finding] = report["findings"].as_array().map_or(&[][..], Vec::as_slice) else {
            anyhow::bail!("not one finding; {wrong}");
        };
        let status = if hangs {
            143
        } else {
            (self.kind != "size").into()
        };
        ensure!(
            finding["kind"] == *self.kind && report["status"] == status,
            "{wrong}"
        );
        ensure!(hangs || wrong.status == status, "{wrong}");
        ensure!(wrong.stderr.matches("\n  fix: ").count() == 1, "{wrong}");
        ensure!(
            wrong.stderr.contains(&format!(" x {} at ", self.kind)),
            "no summary; {wrong}"
        );

        ensure!(!self.places.is_empty(), "no line is marked");
        let ends_with =
            |value: &Value, end: &str| value.as_str().is_some_and(|it| it.ends_with(end));
        for (label, line) in &self.places {
            let is_it = |place: &Value| {
                let top = &place["stack"][0];
                ends_with(&place["what"], label)
                    && ends_with(&top["file"], &self.file)
                    && top["line"] == *line
            };
            let found = finding["places"]
                .as_array()
                .is_some_and(|it| it.iter().any(is_it));
            ensure!(
                found,
                "not {label} at {}:{line}; {}",
                self.file,
                wrong.stderr
            );
        }
        Ok(())
    }
}

fn all_mistakes(run: Runner, is_iwarp: bool) -> Result<()> {
    let mut all = mistakes()?;
    all.retain(|mistake| !(is_iwarp && mistake.traits.contains("ROCE")));
    if run("echo ${RELEASE-}")?.stdout.trim() == Release::Linux5_10.name() {
        all.retain(|mistake| !mistake.traits.contains("SEND_WAITS"));
    }
    ensure!(all.len() > 20, "only {} mistakes were found", all.len());
    let failed = |it: &Mistake| {
        it.prove(run)
            .err()
            .map(|error| format!("{}: {error:#}", it.name))
    };
    let failures: Vec<_> = all.iter().filter_map(failed).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

const RIGHT_PROGRAMS: &str = r#"
# silent SERVER CLIENT: both run under one check, which sees both and says nothing.
silent() {
    ferroce check --json=found -- bash -c "$(declare -f); set -e; serve_and_connect '$1' '$2'" >/dev/null 2>said ||
        fail "$1: $(<said)"
    grep -q '"findings":\[\],"processes":2' found || fail "$1: $(<said) $(<found)"
}
both() { silent "$*" "$* $PEER"; }
silent "rping -s -a $ADDR -C 50 -V" "rping -c -a $ADDR -C 50 -V"
[[ $DEV == siw* ]] && exit
port="-p ${PORT-18515}"
both ibv_rc_pingpong -g "$GID" "$port" -n 200 -c
both ibv_rc_pingpong -g "$GID" "$port" -n 200 -e -N
both ibv_uc_pingpong -g "$GID" "$port" -n 200
both ibv_ud_pingpong -g "$GID" "$port" -n 200 -s 512
both ibv_srq_pingpong -g "$GID" "$port" -n 200
"#;

const COMMAND: &str = r#"
status_of() { "$@" >out 2>said && echo 0 || echo $?; }
is() { [[ $(status_of "${@:2}") == "$1" ]] || fail "not $1 from ${*:2}: $(<said)"; }

is 7 ferroce check -- sh -c 'mistakes unknown_lkey wrong; exit 7'
is 139 ferroce check -- sh -c 'mistakes unknown_lkey wrong; kill -SEGV $$'
grep 'ferroce: 1 error and 0 warnings in 1 process; the program was ended by SIGSEGV' said
is 137 ferroce check -- sh -c 'mistakes unknown_lkey wrong; kill -KILL $$'
grep ' 1 x local-key at .*keys.c:' said

is 1 ferroce check -- sh -c 'mistakes never_signals wrong; mistakes never_signals wrong'
[[ $(grep -c '^ferroce: error' said) == 1 ]]
grep -E ' [0-9]{3} x send-queue-overflow' said
is 0 ferroce check --allow leak,local-key -- mistakes unknown_lkey wrong
[[ ! -s said ]]
is 1 ferroce check --allow leak -- mistakes unknown_lkey wrong
is 2 ferroce check --allow leek -- true
grep leak said

is 127 ferroce check -- ./absent
is 125 ferroce check --trace absent/trace -- touch ran
is 125 ferroce check --json=absent/json -- touch ran
[[ ! -e ran ]]
is 125 ferroce run --trace /dev/full -- true
is 0 ferroce check -- cat <<<input
[[ $(<out) == input ]]
grep 'no process opened a device' said

signals() { "$@" grep 'Sig[BI]' /proc/self/status; }
trap '' PIPE HUP
diff <(signals ferroce check --) <(signals env)
! compgen -G "$TMPDIR/ferroce-events-*"
"#;

/// A program must outlive a check that is killed, and not wait for it.
const KILLED: &str = r#"
pair="ibv_rc_pingpong -g $GID -p $PORT -n 10000 -s 8 -e"
ferroce check -- bash -c "$(declare -f); kill -KILL \$PPID; serve_and_connect '$pair' '$pair $PEER' && touch finished" &
await test -e finished
"#;

const TRACED: &str = r#"
job="$(declare -f); serve_and_connect 'rping -s -a $ADDR -C 3' 'rping -c -a $ADDR -C 3'; kill -SEGV \$\$"
ferroce run --trace trace.json -- bash -c "$job" >&2 || [[ $? == 139 ]]
cat trace.json
"#;

/// Each round of rping has the server read and write 64 bytes, and each end send twice.
fn traced(run: Runner) -> Result<()> {
    let output = run(&format!("{PRELUDE}{TRACED}"))?.success()?;
    let entries: Vec<Value> = serde_json::from_str(&output.stdout)?;
    let named = |phase: &str, name: &str| -> Vec<_> {
        let is_it = |it: &&Value| it["ph"] == phase && it["name"] == name;
        entries.iter().filter(is_it).collect()
    };
    for (name, count) in [
        ("RDMA_READ 64 B", 3),
        ("RDMA_WRITE 64 B", 3),
        ("SEND 16 B", 12),
    ] {
        ensure!(
            [named("b", name).len(), named("e", name).len()] == [count; 2],
            "{name}; {output}"
        );
    }
    ensure!(
        named("X", "ibv_create_qp").len() == 2 && !named("X", "ibv_modify_qp").is_empty(),
        "{output}"
    );

    let read = named("b", "RDMA_READ 64 B")[0];
    ensure!(
        read["args"]["status"] == "IBV_WC_SUCCESS" && read["args"]["size"] == 64,
        "{read}"
    );
    let track = entries
        .iter()
        .find(|it| it["id2"] == read["id2"])
        .context("no track")?;
    ensure!(
        track["name"]
            .as_str()
            .is_some_and(|it| it.starts_with("RC QP ")),
        "{track}"
    );
    // On one clock, the client's first send comes before the server's read, and its second after.
    let sends = named("b", "SEND 16 B")
        .into_iter()
        .filter(|it| it["pid"] != read["pid"]);
    let earlier = sends
        .filter(|it| it["ts"].as_f64() < read["ts"].as_f64())
        .count();
    ensure!(earlier == 1, "{output}");
    Ok(())
}

const LIMITED: &str = r#"
pair="ibv_rc_pingpong -g $GID -p $PORT -n 2000 -s 8 -e"
ferroce check --trace trace.json --trace-limit 1 -- bash -c "$(declare -f); serve_and_connect '$pair' '$pair $PEER'" >&2 2>said
grep 'the trace reached its limit of 1 MiB' said >&2
cat trace.json
"#;

/// The example of docs/check.md, as it is built there and with AddressSanitizer.
const WORDS: &str = r#"
sed 's/buffer = buffers\[0]/buffer = buffers[i]/' words.c >fixed.c
for options in -O0 '-O2 -fsanitize=address'; do
    for name in words fixed; do cc -g $options $name.c -o $name -lrdmacm -libverbs; done
    ASAN_OPTIONS=detect_leaks=0 ferroce check -- ./words 2>said && fail "it passed"
    grep -q '^  seen at words.c:22 in send_words' said && grep -q '^  posted at words.c:19 ' said || fail "$(<said)"
    [[ $(ASAN_OPTIONS=detect_leaks=0 ferroce check -- ./fixed 2>&1) == $'one\ntwo\nthree' ]]
done
"#;

const LOGGED: &str = r#"
FERROCE_LOG=trace mistakes never_signals right 2>said
[[ $(grep -c 'post: RC QP [0-9]*: RDMA_WRITE of 64 bytes with wr_id 0, unsignalled' said) == 188 ]]
[[ $(grep -c 'completion: RC QP [0-9]*: send request with wr_id 0' said) == 12 ]]
"#;

/// The same body on rxe, on siw and on the direct device. It is told whether that is iWARP.
fn everywhere(name: &str, body: fn(Runner, bool) -> Result<()>) -> [Case; 3] {
    let in_guest = |name, is_iwarp| {
        Case::new(name, move |guest| {
            body(&mut |script| guest.try_run(script), is_iwarp)
        })
        .deadline(400)
    };
    [
        in_guest(format!("check::{name}"), false).quick_on(&[ferroce_tests::Release::Sid]),
        in_guest(format!("check::siw::{name}"), true).siw().slow(),
        Case::direct(format!("check::{name}"), move |direct| {
            body(&mut |script| direct.try_run(script), false)
        }),
    ]
}

pub fn cases() -> Vec<Case> {
    let limited = Case::direct("check::trace_limit", |direct| {
        let trace = direct.run(LIMITED)?.stdout;
        ensure!(
            (1_000_000..=1 << 20).contains(&trace.len()),
            "{} bytes",
            trace.len()
        );
        let entries: Vec<Value> = serde_json::from_str(&trace)?;
        let last = entries.last().context("it is empty")?;
        ensure!(last.to_string().contains("reached its limit"), "{last}");
        Ok(())
    });
    let mut cases = vec![
        limited,
        Case::direct("check::words", |direct| {
            let source = fs::read_to_string(host::repo().join("docs/check/words.c"))?;
            direct
                .run(&format!("cat >words.c <<'END'\n{source}END\n{WORDS}"))
                .map(drop)
        }),
        Case::direct_script("check::command", COMMAND),
        Case::direct_script("check::killed", KILLED),
    ];
    cases.extend(everywhere("mistakes", all_mistakes));
    cases.extend(everywhere("trace", |run, _| traced(run)));
    cases.extend(everywhere("log", |run, _| run(LOGGED)?.success().map(drop)));
    cases.extend(everywhere("right_programs", |run, _| {
        run(&[PRELUDE, RIGHT_PROGRAMS].concat())?
            .success()
            .map(drop)
    }));
    cases
}
