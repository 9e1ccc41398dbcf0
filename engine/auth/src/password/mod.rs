//! Basic authentication.
//!
//! A hash is slow by design, so one thread computes them all, and each user's last good password is
//! remembered. Wrong passwords can therefore delay only a user's first request from an address.

mod apr1;
mod guesses;
mod hash;
mod htpasswd;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::anyhow;
use futures::channel::oneshot;
use ring::hmac::{self, HMAC_SHA256};
use ring::rand::SystemRandom;

use self::guesses::{Guesser, Guesses};
use self::hash::Hash;
use self::htpasswd::Users;
use crate::reload::{self, Current, Files};
use crate::{Config, Identity, Refusal};

/// SHA-crypt takes time by the square of the length. `htpasswd` itself stops at 255.
const PASSWORD_BYTES_MAX: usize = 512;

/// Different guesses that may wait: in all, and at one name. Equal ones share a place.
const WAITING_MAX: usize = 256;
const WAITING_FOR_USER_MAX: usize = 4;

/// After a wrong password the thread rests this many times as long as it worked, since it shares
/// its core with a shard.
const REST_FACTOR: u32 = 3;

/// So that a shard which wakes takes the core at once.
const NICENESS: i32 = 10;

/// Stands for a user and a hash, or for those and a password, under a key that never leaves this process.
type Digest = [u8; 32];

struct Job {
    user: String,
    /// Of the user and the hash, so that an old password earns no guesses at a new one.
    account: Digest,
    password: Vec<u8>,
    hash: Hash,
    /// False if `hash` is someone else's, and is computed only to take the time.
    is_user: bool,
    digest: Digest,
}

#[derive(Default)]
struct Checks {
    /// By user. A changed hash changes the digest, so a reload need not clear this.
    accepted: BTreeMap<String, Digest>,
    waiting: BTreeMap<Digest, Waiting>,
    guesses: Guesses,
}

struct Waiting {
    user: String,
    callers: Vec<oneshot::Sender<bool>>,
}

pub(crate) struct Passwords {
    users: Arc<Current<Users>>,
    key: hmac::Key,
    checks: Arc<Mutex<Checks>>,
    /// One for each entry of `waiting`.
    jobs: Sender<Job>,
}

fn lock(checks: &Mutex<Checks>) -> MutexGuard<'_, Checks> {
    checks.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Passwords {
    pub fn load(config: &Config, files: &mut Files) -> anyhow::Result<Option<Self>> {
        let Some(path) = &config.htpasswd_file else {
            return Ok(None);
        };
        let key = hmac::Key::generate(HMAC_SHA256, &SystemRandom::new());
        let (jobs, queue) = mpsc::channel();
        let passwords = Self {
            users: files.read("htpasswd_file", path, Users::parse)?,
            key: key.map_err(|_| anyhow!("the system gives no randomness"))?,
            checks: Arc::default(),
            jobs,
        };
        let checks = passwords.checks.clone();
        reload::spawn("auth-passwords", move || work(&queue, &checks))?;
        Ok(Some(passwords))
    }

    pub async fn check(
        &self,
        pair: &[u8],
        from: Option<IpAddr>,
        now_ms: u64,
    ) -> Result<Identity, Refusal> {
        let colon = pair.iter().position(|&byte| byte == b':');
        let (user, password) = pair.split_at(colon.ok_or(Refusal::NotAPair)?);
        let job = self
            .job(user, &password[1..])
            .ok_or(Refusal::WrongPassword)?;
        let (role, account, digest) = (job.user.clone(), job.account, job.digest);
        let guesser = lock(&self.checks).guesses.guesser(account, from);
        if let Some(verdict) = self.submit(job, guesser, now_ms)?
            && !verdict.await.map_err(|_| Refusal::Busy)?
        {
            lock(&self.checks).guesses.note_wrong(&guesser, digest);
            return Err(Refusal::WrongPassword);
        }
        if let Some(from) = from {
            lock(&self.checks).guesses.note_right(account, from, now_ms);
        }
        let expires_ms = None;
        Ok(Identity { role, expires_ms })
    }

    /// A name that is no user's is treated just as one that is, down to a hash of like cost.
    fn job(&self, user: &[u8], password: &[u8]) -> Option<Job> {
        let user = str::from_utf8(user).ok().filter(|it| crate::is_role(it))?;
        let password = (password.len() <= PASSWORD_BYTES_MAX).then_some(password)?;
        let users = self.users.get();
        let own = users.hash_of(user);
        let lot = self.digest(&[user.as_bytes()]);
        let hash = own.or(users.any_hash(u16::from_le_bytes([lot[0], lot[1]]).into()))?;
        let is_user = own.is_some();
        Some(Job {
            digest: self.digest(&[
                user.as_bytes(),
                &[is_user.into()],
                hash.as_bytes(),
                password,
            ]),
            user: user.to_owned(),
            account: self.digest(&[user.as_bytes(), hash.as_bytes()]),
            password: password.to_vec(),
            hash: hash.clone(),
            is_user,
        })
    }

    /// Only the last part may hold a newline.
    fn digest(&self, parts: &[&[u8]]) -> Digest {
        let tag = hmac::sign(&self.key, &parts.join(&b'\n'));
        tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
    }

    /// `None` if the password is known to be good.
    fn submit(
        &self,
        job: Job,
        guesser: Guesser,
        now_ms: u64,
    ) -> Result<Option<oneshot::Receiver<bool>>, Refusal> {
        let checks = &mut *lock(&self.checks);
        if checks.guesses.is_repeat(&guesser, &job.digest) {
            return Err(Refusal::WrongPassword);
        }
        let (caller, verdict) = oneshot::channel();
        if let Some(waiting) = checks.waiting.get_mut(&job.digest) {
            waiting.callers.push(caller);
            return Ok(Some(verdict));
        }
        // Even for the right password, or any other answer would show a guess to be wrong.
        if !checks.guesses.has_any_left(&guesser, now_ms) {
            return Err(Refusal::TooManyGuesses);
        }
        if checks.accepted.get(&job.user) == Some(&job.digest) {
            return Ok(None);
        }
        checks.guesses.count(guesser, now_ms);
        let guesses = checks.waiting.values().filter(|it| it.user == job.user);
        if checks.waiting.len() >= WAITING_MAX || guesses.count() >= WAITING_FOR_USER_MAX {
            return Err(Refusal::Busy);
        }
        let (digest, user, callers) = (job.digest, job.user.clone(), vec![caller]);
        self.jobs.send(job).map_err(|_| Refusal::Busy)?;
        checks.waiting.insert(digest, Waiting { user, callers });
        Ok(Some(verdict))
    }
}

fn work(queue: &Receiver<Job>, checks: &Mutex<Checks>) {
    // On Linux this concerns one thread. It fails only if the process is nicer already.
    rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS).ok();
    for job in queue {
        if drop_if_abandoned(&mut lock(checks), &job.digest) {
            continue;
        }
        let began = Instant::now();
        let is_right = std::hint::black_box(job.hash.is_of(&job.password)) && job.is_user;
        let spent = began.elapsed();
        let waiting = {
            let mut checks = lock(checks);
            if is_right {
                checks.accepted.insert(job.user, job.digest);
            }
            checks.waiting.remove(&job.digest)
        };
        for caller in waiting.into_iter().flat_map(|it| it.callers) {
            caller.send(is_right).ok();
        }
        if !is_right {
            std::thread::sleep(spent * REST_FACTOR);
        }
    }
}

fn drop_if_abandoned(checks: &mut Checks, digest: &Digest) -> bool {
    let callers = &checks.waiting[digest].callers;
    callers.iter().all(oneshot::Sender::is_canceled) && checks.waiting.remove(digest).is_some()
}
