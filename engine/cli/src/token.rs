//! `geminga token`: keys and tokens for a server with authentication. It needs no server.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use geminga_auth::token::{Curve, KeyPair, Signer, Token, generate_secret};
use geminga_auth::{Authenticator, Config, Proof};
use geminga_remote::{file, read_token};
use geminga_shard::time::wall_ms;
use serde_json::json;

use crate::admin::role;
use crate::table::harmless;
use crate::{Trouble, dates};

/// Keeps the time of expiry within what dates can show.
const LIFE_MAX: Duration = Duration::from_secs(1000 * 365 * 24 * 3600);

#[derive(clap::Args)]
pub struct TokenArgs {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a secret key, for auth.token_secret_file
    #[command(alias = "create-secret-key")]
    SecretKey {
        /// The new file
        file: PathBuf,
    },
    /// Make a private key to sign with, and its public key, for auth.token_public_key_file
    #[command(alias = "create-key-pair")]
    KeyPair {
        private_file: PathBuf,
        public_file: PathBuf,
        #[arg(long, value_enum, ignore_case = true, default_value = "ES256")]
        algorithm: Algorithm,
    },
    /// Make a token for a role
    Create(Create),
    /// Print a token's header and claims, without checking it
    Show(Given),
    /// Check a token as a server would, and print its role
    Validate(Validate),
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "UPPER")]
enum Algorithm {
    Es256,
    Es384,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("key").required(true))]
struct Create {
    /// Sign with this secret key, by HS256
    #[arg(long, value_name = "FILE", group = "key")]
    secret_key: Option<PathBuf>,
    /// Sign with this private key: RSA, P-256, P-384 or Ed25519
    #[arg(long, value_name = "FILE", group = "key")]
    private_key: Option<PathBuf>,
    /// The role
    #[arg(long, value_name = "ROLE", value_parser = role)]
    subject: String,
    /// How long it lasts, such as 90m, 30d or 1y [default: for ever]
    #[arg(long, alias = "expiry-time", value_name = "TIME", value_parser = life)]
    expires_in: Option<Duration>,
    /// For a server with auth.token_audience
    #[arg(long, value_name = "NAME")]
    audience: Option<String>,
    /// For a server with auth.token_issuer
    #[arg(long, value_name = "NAME")]
    issuer: Option<String>,
    /// The key's name in a key set
    #[arg(long, value_name = "KID")]
    key_id: Option<String>,
    /// Write it to this new file [default: print it]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(clap::Args)]
struct Given {
    /// The token [default: read from standard input]
    token: Option<String>,
    /// Read the token from this file
    #[arg(short, long, alias = "token-file", conflicts_with = "token")]
    file: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("keys").required(true).multiple(true))]
struct Validate {
    #[command(flatten)]
    given: Given,
    /// As auth.token_secret_file
    #[arg(long, value_name = "FILE", group = "keys")]
    secret_key: Option<PathBuf>,
    /// As auth.token_public_key_file
    #[arg(long, value_name = "FILE", group = "keys")]
    public_key: Option<PathBuf>,
    /// As auth.token_jwks
    #[arg(long, value_name = "FILE|URL", group = "keys")]
    jwks: Option<String>,
    /// As auth.token_jwks_ca_file
    #[arg(long, value_name = "FILE", requires = "jwks")]
    ca_file: Option<PathBuf>,
    /// As auth.token_audience
    #[arg(long, value_name = "NAME")]
    audience: Option<String>,
    /// As auth.token_issuer
    #[arg(long, value_name = "NAME")]
    issuer: Option<String>,
    /// As auth.token_role_claim
    #[arg(long, value_name = "NAME", default_value = "sub")]
    role_claim: String,
}

fn life(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text).map_err(|error| error.to_string())? {
        life if (Duration::from_secs(1)..=LIFE_MAX).contains(&life) => Ok(life),
        _ => Err("it must be from a second to 1000 years".into()),
    }
}

pub fn token(args: TokenArgs) -> Result<()> {
    // A weak secret, or why a key set cannot be fetched.
    let log = tracing_subscriber::fmt().without_time().with_target(false);
    let log = log.with_ansi(io::stderr().is_terminal());
    log.with_writer(io::stderr).init();

    let said = match args.command {
        Command::SecretKey { file } => {
            write_new(&file, &generate_secret()?)?;
            format!("Wrote a secret key to {file:?}.")
        }
        Command::KeyPair {
            private_file,
            public_file,
            algorithm,
        } => key_pair(&private_file, &public_file, algorithm)?,
        Command::Create(args) => create(args)?,
        Command::Show(given) => show(&given.read()?)?,
        Command::Validate(args) => validate(args)?,
    };
    writeln!(io::stdout(), "{said}").context("cannot print")
}

/// Only its owner may read it. Replacing a key would end every token that it has signed.
fn write_new(path: &Path, content: &str) -> Result<()> {
    let mut options = OpenOptions::new();
    let mut file = match options.write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!(Trouble::Conflict.because(format!("{path:?} exists, and is left as it is")));
        }
        opened => opened.with_context(|| format!("cannot create {path:?}"))?,
    };
    let written = (file.write_all(content.as_bytes())).and_then(|()| file.sync_all());
    let written = written.inspect_err(|_| drop(std::fs::remove_file(path)));
    written.with_context(|| format!("cannot write {path:?}"))
}

fn key_pair(private: &Path, public: &Path, algorithm: Algorithm) -> Result<String> {
    ensure!(private != public, "the two keys need a file each");
    let pair = KeyPair::generate(match algorithm {
        Algorithm::Es256 => Curve::P256,
        Algorithm::Es384 => Curve::P384,
    })?;
    write_new(private, &pair.private)?;
    // Half a pair would look as if it went with the file that is there.
    write_new(public, &pair.public).inspect_err(|_| drop(std::fs::remove_file(private)))?;
    Ok(format!(
        "Wrote a private key to {private:?}, and its public key to {public:?}."
    ))
}

fn create(args: Create) -> Result<String> {
    let (path, read): (_, fn(&[u8]) -> _) = match (args.secret_key, args.private_key) {
        (Some(path), _) => (path, Signer::from_secret),
        (_, path) => (path.expect("clap requires one"), Signer::from_private_key),
    };
    let signer = file::bytes(&path).and_then(|content| read(&content));
    let signer = signer.with_context(|| format!("cannot sign with {path:?}"))?;
    let now = Duration::from_millis(wall_ms());
    let mut claims = json!({ "sub": args.subject, "iat": now.as_secs() });
    let expiry = (args.expires_in).map(|life| (now + life).as_secs_f64().ceil() as u64);
    for (name, value) in [
        ("exp", json!(expiry)),
        ("aud", json!(args.audience)),
        ("iss", json!(args.issuer)),
    ] {
        if !value.is_null() {
            claims[name] = value;
        }
    }
    let token = signer.sign(&claims, args.key_id)?;
    match args.output {
        Some(path) => write_new(&path, &token).map(|()| format!("Wrote a token to {path:?}.")),
        None => Ok(token),
    }
}

impl Given {
    fn read(self) -> Result<String> {
        match (self.token, self.file) {
            (Some(token), _) => Ok(token.trim().to_owned()),
            (_, Some(path)) => read_token(&path),
            (None, None) => {
                if io::stdin().is_terminal() {
                    eprintln!("Paste a token, and end with Enter and Ctrl-D.");
                }
                read_token(Path::new("-"))
            }
        }
    }
}

fn date(ms: u64) -> String {
    dates::in_seconds(ms.min(dates::LAST_MS)).unwrap_or_default()
}

fn show(token: &str) -> Result<String> {
    let token = Token::parse(token.as_bytes())?;
    let expires = token.claims.get("exp").and_then(|it| it.as_f64());
    let expires = expires.map(|seconds| date((seconds * 1000.0) as u64));
    let shown = json!({ "header": token.header, "claims": token.claims, "expires": expires });
    let lines: Vec<_> = format!("{shown:#}").lines().map(harmless).collect();
    Ok(lines.join("\n"))
}

fn validate(args: Validate) -> Result<String> {
    let config = Config {
        token_secret_file: args.secret_key,
        token_public_key_file: args.public_key,
        token_jwks: args.jwks,
        token_jwks_ca_file: args.ca_file,
        token_audience: args.audience,
        token_issuer: args.issuer,
        token_role_claim: args.role_claim,
        ..Config::default()
    };
    config.validate().map_err(anyhow::Error::msg)?;
    let authenticator = Authenticator::load(&config)?.expect("clap requires a key");
    let proof = Proof::from_connect("token", args.given.read()?.as_bytes(), None);
    let checked = futures::executor::block_on(authenticator.authenticate(&proof, wall_ms()));
    let principal = checked.map_err(|refusal| match refusal.is_temporary() {
        true => Trouble::Unavailable.because(refusal.to_string()),
        false => Trouble::Denied.because(refusal.to_string()),
    })?;
    let life = principal.expires_ms.map(date);
    let life = life.map_or("with no expiry".into(), |date| format!("until {date}"));
    Ok(format!("Valid for the role {:?}, {life}.", principal.role))
}
