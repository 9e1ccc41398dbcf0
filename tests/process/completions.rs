//! `geminga completions`.

use std::process::Command;

use crate::support::geminga;

fn script(shell: &str) -> String {
    let output = geminga().args(["completions", shell]).output().unwrap();
    assert!(output.status.success(), "{shell}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn bash_completes_commands_flags_and_values() {
    const COMPLETE: &str = r#"
        source "$0"
        [[ $(complete -p geminga) =~ -F\ ([^ ]+) ]]
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        "${BASH_REMATCH[1]}" geminga "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}""#;
    let directory = crate::support::scratch();
    let file = directory.path().join("geminga.bash");
    std::fs::write(&file, script("bash")).unwrap();
    for (typed, expected) in [
        ("geminga stan", "standalone"),
        ("geminga node --jou", "--journal-dir"),
        ("geminga admin bookies dec", "decommission"),
        ("geminga admin resource-groups cr", "create"),
        ("geminga move-journal --t", "--to"),
        ("geminga completions z", "zsh"),
    ] {
        let mut bash = Command::new("bash");
        bash.args(["-c", COMPLETE]).arg(&file);
        let offered = bash.args(typed.split(' ')).output().unwrap().stdout;
        assert_eq!(String::from_utf8(offered).unwrap().trim(), expected);
    }
}

#[test]
fn other_shells_get_a_script_too() {
    for shell in ["zsh", "fish"] {
        assert!(script(shell).contains("journal-dir"), "{shell}");
    }
}
