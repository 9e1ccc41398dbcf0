//! `geminga token`.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::Shell;

#[test]
fn key_files_are_private_and_never_overwritten() {
    let shell = Shell::with_tokens();
    shell.run("token key-pair private.pem public.pem");
    let names = ["secret.key", "root.jwt", "private.pem", "public.pem"];
    let before = names.map(|name| shell.read(name));
    for words in [
        "token secret-key secret.key",
        "token key-pair private.pem new.pem",
        "token key-pair new.pem public.pem",
        "token create --secret-key secret.key --subject a --output root.jwt",
    ] {
        shell.assert_fails(words, 4, "exists");
    }
    assert_eq!(names.map(|name| shell.read(name)), before);
    let modes = shell.0.path().read_dir().unwrap();
    let modes = modes.map(|entry| entry.unwrap().metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(Vec::from_iter(modes), [0o600; 5]);
}

#[test]
fn a_token_is_made_shown_and_checked() {
    let shell = Shell::with_tokens();
    shell.run("token key-pair private.pem public.pem --algorithm es384");
    let create = "token create --private-key private.pem --subject ada";
    shell.run(&format!(
        "{create} --expires-in 2h --audience shop --issuer me --key-id k1 -o t.jwt"
    ));

    let shown: Value = serde_json::from_str(&shell.run("token show --file t.jwt")).unwrap();
    assert_eq!(
        shown["header"],
        json!({ "alg": "ES384", "kid": "k1", "typ": "JWT" })
    );
    let time = |name: &str| shown["claims"][name].as_u64().unwrap();
    assert!(
        (7200..=7201).contains(&(time("exp") - time("iat"))),
        "{shown}"
    );

    let validate = "token validate --public-key public.pem";
    let token = shell.read("t.jwt");
    assert_eq!(
        shell.run(&format!("{validate} --audience shop --issuer me {token}")),
        format!(
            "Valid for the role \"ada\", until {}.\n",
            shown["expires"].as_str().unwrap()
        )
    );
    for (words, code, reason) in [
        (format!("{validate} --audience bank {token}"), 6, "audience"),
        (format!("{validate} --file root.jwt"), 6, "no key"),
        (validate.into(), 1, "it is empty"),
        (
            format!("token validate --secret-key public.pem {token}"),
            1,
            "not a secret",
        ),
        ("token show --file secret.key".into(), 1, "not a JWT"),
        (
            create.replace("private.pem", "public.pem"),
            1,
            "no RSA, P-256",
        ),
        (format!("{create} --expires-in 0s"), 2, "from a second"),
    ] {
        shell.assert_fails(&words, code, reason);
    }
}
