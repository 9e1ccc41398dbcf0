//! Our own commands against a server with authentication, as an operator types them.

mod admin;
mod guesses;
mod replication;
mod tls;
mod token_command;

use std::io::Write;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::support::{Process, Server, eventually, geminga, scratch, standalone};

/// `ada`, with the password `x`.
const HTPASSWD: &str = "ada:$apr1$abc$51YrpNiEtKAQp4coykJmu.\r\n";

/// A directory to run commands in.
struct Shell(TempDir);

impl Shell {
    fn new() -> Self {
        Self(scratch())
    }

    /// With `secret.key`, and a `ROLE.jwt` for `root` and for `ada`.
    fn with_tokens() -> Self {
        let shell = Self::new();
        shell.run("token secret-key secret.key");
        shell.issue("root");
        shell.issue("ada");
        shell
    }

    fn issue(&self, role: &str) {
        self.run(&format!(
            "token create --secret-key secret.key --subject {role} -o {role}.jwt"
        ));
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.0.path().join(name), text).unwrap();
    }

    /// Words of the form `GEMINGA_NAME=VALUE` are variables.
    fn prepare(&self, mut command: Command, words: &str) -> Command {
        command.current_dir(self.0.path());
        for word in words.split_whitespace() {
            match word
                .split_once('=')
                .filter(|_| word.starts_with("GEMINGA_"))
            {
                Some((name, value)) => command.env(name, value),
                None => command.arg(word),
            };
        }
        command
    }

    fn serve(&self, words: &str) -> Server {
        let words = format!(
            "{words} --set auth.token_secret_file=secret.key --set auth.superuser_roles=root"
        );
        Server::start(&mut self.prepare(standalone("data"), &words))
    }

    #[track_caller]
    fn run(&self, words: &str) -> String {
        let output = self.prepare(geminga(), words).output().unwrap();
        assert!(output.status.success(), "{words}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// No failure may show a token.
    #[track_caller]
    fn assert_fails(&self, words: &str, code: i32, reason: &str) {
        let output = self.prepare(geminga(), words).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(code), "{words}: {said}");
        assert!(
            said.contains(reason) && !said.contains("eyJ"),
            "{words}: {said}"
        );
    }
}

fn urls(server: &Server) -> (String, String) {
    (
        format!("--url {}", server.url()),
        format!("--admin-url http://{}", server.http_address),
    )
}

#[test]
fn commands_take_a_token_or_a_password_and_say_why_they_are_refused() {
    let shell = Shell::with_tokens();
    let token = shell.read("root.jwt");
    shell.write("users", HTPASSWD);
    shell.write("password", "\u{feff}x\r\n");
    shell.write("saved.jwt", &format!("\u{feff}{token}\r\n\r\n"));
    let server = shell.serve(&format!(
        "GEMINGA_TOKEN={token} GEMINGA_PASSWORD=x --set log_level=debug --set auth.htpasswd_file=users"
    ));
    let (url, admin) = urls(&server);
    shell.run(&format!(
        "admin {admin} --token {token} permissions grant ada produce --namespace public/default"
    ));

    for credentials in [
        format!("--token {token}"),
        format!("GEMINGA_TOKEN={token}"),
        "GEMINGA_TOKEN=stale --token-file saved.jwt".into(),
        "--user ada --password-file password".into(),
        "GEMINGA_PASSWORD=x --user ada".into(),
    ] {
        shell.run(&format!("produce orders hello {url} {credentials}"));
        let listed = shell.run(&format!(
            "admin topics list public/default {admin} {credentials}"
        ));
        assert!(listed.contains("orders"), "{listed}");
    }
    let consumed = shell.run(&format!("consume orders -n 5 {url} --token-file root.jwt"));
    assert_eq!(consumed, "hello\n".repeat(5));

    let forged = geminga_auth::sign_hs256(b"another secret", "root", None);
    for command in [
        format!("consume orders {url}"),
        format!("admin tenants list {admin}"),
        format!("perf run --messages 1 --partitions 2 {url} {admin}"),
    ] {
        for (credentials, code, reason) in [
            ("", 6, "GEMINGA_TOKEN"),
            (&format!("--token {forged}"), 6, "its signature is wrong"),
            ("GEMINGA_PASSWORD=y --user ada", 6, "the password is wrong"),
            ("--token-file ada.jwt", 6, "not authorized"),
            (
                &format!("--token-file {token}"),
                1,
                "where its file's name belongs",
            ),
            ("--user ada", 1, "--password-file"),
            ("--user ada --token-file ada.jwt", 1, "only one"),
            ("--token-file ada.jwt --ca-file ca.pem", 1, "pulsar+ssl://"),
        ] {
            shell.assert_fails(&format!("{command} {credentials}"), code, reason);
        }
    }
    assert!(!server.process.log().join("\n").contains("eyJ"));
    server.stop();
}

/// A `produce` that waits for its input, and has had its first message stored.
fn open_producer(
    shell: &Shell,
    server: &Server,
    credentials: &str,
) -> (Process, std::io::PipeWriter) {
    let url = urls(server).0;
    let (input, mut lines) = std::io::pipe().unwrap();
    let mut command = shell.prepare(geminga(), &format!("produce orders {url} {credentials}"));
    let producer = Process::spawn(command.stdin(input).stdout(Stdio::null()));
    writeln!(lines, "before").unwrap();
    shell.run(&format!("consume orders -n 1 {url} --token-file root.jwt"));
    (producer, lines)
}

#[test]
fn a_running_command_reads_its_token_again_when_the_servers_key_changes() {
    let shell = Shell::with_tokens();
    let server = shell.serve("");
    let (url, admin) = urls(&server);
    let (mut producer, mut lines) = open_producer(&shell, &server, "--token-file root.jwt");
    // Only a token that is never renewed shows when the connections have been checked again.
    let words = format!("consume orders {url} --token {}", shell.read("root.jwt"));
    let mut stale = Process::spawn(
        shell
            .prepare(geminga(), &format!("{words} -s stale"))
            .stdout(Stdio::null()),
    );
    eventually(|| {
        let listed = shell.run(&format!(
            "admin subscriptions list orders {admin} --token-file root.jwt"
        ));
        listed.contains("stale").then_some(()).ok_or(listed)
    });

    shell.run("token secret-key next.key");
    shell.write(
        "root.jwt",
        &shell.run("token create --secret-key next.key --subject root"),
    );
    shell.write("secret.key", &shell.read("next.key"));
    assert_eq!(stale.wait().code(), Some(6), "{:?}", stale.log());

    writeln!(lines, "after").unwrap();
    drop(lines);
    assert_eq!(producer.wait().code(), Some(0));
    let consumed = shell.run(&format!("consume orders -n 2 {url} --token-file root.jwt"));
    assert_eq!(consumed, "before\nafter\n");
    server.stop();
}

#[test]
fn a_user_who_is_removed_from_the_file_is_disconnected() {
    let shell = Shell::with_tokens();
    shell.write("users", HTPASSWD);
    let server = shell.serve("--set auth.htpasswd_file=users");
    let admin = urls(&server).1;
    shell.run(&format!(
        "admin {admin} --token-file root.jwt permissions grant ada produce --tenant public"
    ));
    let (mut producer, mut lines) = open_producer(&shell, &server, "GEMINGA_PASSWORD=x --user ada");
    shell.write("users", "");
    eventually(|| match writeln!(lines, "more") {
        Ok(()) => Err("it still publishes".into()),
        Err(_) => Ok(()),
    });
    assert_eq!(producer.wait().code(), Some(6));
    assert!(producer.log()[0].contains("the password is wrong"));
    server.stop();
}
