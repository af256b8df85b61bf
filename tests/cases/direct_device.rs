//! What the cases of `tests/programs/verbs/direct` cannot show: they are one program, and one user.

use ferroce_tests::{Case, Direct, Release};

/// `setarch`, since older sanitizers cannot live with the wide random offsets of newer kernels.
const THREAD_SANITIZER: &str = r#"
cc -g -O1 -Wall -Werror -fsanitize=thread -o threads "$ROOT/repo/tests/guest/threads.c" -libverbs
setarch -R ./threads
setarch -R ./threads with-a-race 2>said && fail 'the sanitizer saw nothing'
grep "global 'raced'" said
"#;

/// Prints how many bytes the device answers an open with. The guest has only this one device.
const KNOCK: &str = r#"
cat >/tmp/work/knock.py <<'END'
import re, socket, struct
name, = set(re.findall(r"@(ferroce/device/\S+)", open("/proc/net/unix").read()))
file = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
file.connect("\0" + name)
try:
    file.send(struct.pack("IIQQII", 1, 0, 1, 0, 0, 0))
    print(len(file.recv(100)))
except ConnectionError:
    print(0)
END
"#;

const AS_ANOTHER_USER: &str = r#"
await test -e /tmp/work/open
setpriv --reuid=1000 --regid=1000 --clear-groups python3 /tmp/work/knock.py >/tmp/work/answer
touch /tmp/work/knocked
"#;

const AS_ITS_USER: &str = r#"
announcing rping -s -a 127.0.0.1 &
await_server $!
(($(python3 /tmp/work/knock.py) > 0)) || fail 'its own user got no answer'
touch /tmp/work/open
await test -e /tmp/work/knocked
(($(</tmp/work/answer) == 0)) || fail 'another user got an answer'
kill $!
"#;

pub fn cases() -> Vec<Case> {
    let another_user = Case::new("direct::device::turns_another_user_away", |guest| {
        guest.run(KNOCK)?;
        guest.spawn(AS_ANOTHER_USER)?;
        Direct::Guest(guest).run(AS_ITS_USER).map(drop)
    });
    vec![
        Case::direct_script("device::thread_sanitizer", THREAD_SANITIZER),
        another_user.bare().on(&[Release::Sid]),
    ]
}
