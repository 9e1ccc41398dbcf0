//! The authenticator from outside. What is in `samples/` was made with OpenSSL, PyJWT, Python's
//! bcrypt and the C library's crypt, so that Geminga is not checked against itself.

mod key_sets;
mod methods;
mod passwords;
mod tokens;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use futures::executor::block_on;
use geminga_auth::{Authenticator, Config, Proof, Refusal};
use serde_json::{Value, json};
use tempfile::TempDir;

const NOW_MS: u64 = 1_800_000_000_000;
const SECRET: &[u8] = b"a secret that only these tests know of";

fn sample(name: &str) -> Vec<u8> {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/auth/samples");
    std::fs::read(samples.join(name)).unwrap()
}

fn sample_text(name: &str) -> String {
    String::from_utf8(sample(name)).unwrap()
}

/// For `ada`, with its key's name as `kid`.
fn sample_token(algorithm: &str) -> String {
    let tokens: Value = serde_json::from_slice(&sample("tokens.json")).unwrap();
    tokens[algorithm].as_str().unwrap().to_owned()
}

fn ada() -> Result<String, Refusal> {
    Ok("ada".into())
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came to hold");
        std::thread::sleep(Duration::from_millis(10));
    }
}

struct Server {
    authenticator: Authenticator,
    directory: TempDir,
}

impl Server {
    /// Each of `files` is a setting, and what its file holds.
    fn try_start(files: &[(&str, &[u8])], mut settings: Value) -> Result<Self, String> {
        let directory = TempDir::new().unwrap();
        for (key, content) in files {
            let path = directory.path().join(key);
            std::fs::write(&path, content).unwrap();
            settings[key] = json!(path);
        }
        let config: Config = serde_json::from_value(settings).unwrap();
        config.validate()?;
        let loaded = Authenticator::load(&config).map_err(|error| error.to_string())?;
        Ok(Self {
            authenticator: loaded.unwrap(),
            directory,
        })
    }

    fn with(key: &str, content: impl AsRef<[u8]>) -> Self {
        Self::try_start(&[(key, content.as_ref())], json!({})).unwrap()
    }

    #[track_caller]
    fn assert_refuses(key: &str, content: impl AsRef<[u8]>, cause: &str) {
        let started = Self::try_start(&[(key, content.as_ref())], json!({}));
        let error = started.err().expect(cause);
        assert!(
            error.contains(cause) && error.contains(&format!("auth.{key}")),
            "{error}"
        );
    }

    fn path(&self, key: &str) -> PathBuf {
        self.directory.path().join(key)
    }

    /// Returns once the change is in force.
    fn rewrite(&self, key: &str, content: impl AsRef<[u8]>) {
        let before = self.authenticator.generation();
        std::fs::write(self.path(key), content).unwrap();
        eventually(|| self.authenticator.generation() > before);
    }

    fn role(&self, proof: Proof) -> Result<String, Refusal> {
        let principal = block_on(self.authenticator.authenticate(&proof, NOW_MS))?;
        Ok(principal.role.to_string())
    }

    fn token(&self, token: &str) -> Result<String, Refusal> {
        self.role(Proof::from_connect("token", token.as_bytes(), None))
    }

    fn basic(&self, pair: &str) -> Result<String, Refusal> {
        self.role(Proof::from_connect("basic", pair.as_bytes(), None))
    }
}
