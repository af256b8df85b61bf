//! The how-to's first program, built and run as the page says.

use ferroce_tests::Case;

const SOURCE: &str = include_str!("../../docs/hello.c");

const WORKS: &str = r#"
serve_and_connect 'hello >received' 'hello $PEER "a first write"'
grep -x "$DEV received: a first write" received
"#;

const BUILD: &str = r#"
build() { cc -Wall -Wextra -Werror -o hello hello.c -lrdmacm -libverbs; }
PATH=$PWD:$PATH
build
"#;

const BROKEN: &str = r#"
sed -i 's/ | IBV_ACCESS_REMOTE_WRITE//' hello.c
build
serve_and_connect '! hello' '! FERROCE_LOG=error hello $PEER text 2>said'
cat said
grep -x 'hello: remote access error' said
grep '^ferroce: .*IBV_WC_REM_ACCESS_ERR.*lacks the IBV_ACCESS_REMOTE_' said
"#;

pub fn cases() -> Vec<Case> {
    let from_source = format!("cat >hello.c <<'END'\n{SOURCE}END\n{BUILD}{WORKS}{BROKEN}");
    vec![
        Case::direct_script("how_to::first_program", from_source),
        Case::script("how_to::first_program", WORKS),
    ]
}
