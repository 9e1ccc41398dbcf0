//! Starting a process under the limits and system-call filters that containers set.

use std::collections::BTreeMap;
use std::process::Command;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};

pub const IO_URING_CALLS: [libc::c_long; 3] = [
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_register,
    libc::SYS_io_uring_enter,
];

/// As Docker's default profile answers a call that it denies.
pub const DENY: SeccompAction = SeccompAction::Errno(libc::EPERM as u32);

/// Runs `body` on a thread where these calls meet with `action`, as they do in all that it starts.
pub fn filtered<T: Send>(
    calls: &[libc::c_long],
    action: SeccompAction,
    body: impl FnOnce() -> T + Send,
) -> T {
    let rules: BTreeMap<_, Vec<SeccompRule>> = calls.iter().map(|it| (*it, Vec::new())).collect();
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, arch).unwrap();
    let filter = BpfProgram::try_from(filter).unwrap();
    let confined = move || {
        seccompiler::apply_filter(&filter).unwrap();
        body()
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap())
}

pub fn under_ulimit(limit: &str, geminga: &Command) -> Command {
    let mut command = Command::new("/bin/sh");
    let script = format!("ulimit {limit} && exec \"$@\"");
    command.env_clear().args(["-c", &script, "sh"]);
    command.envs((geminga.get_envs()).filter_map(|(name, value)| Some((name, value?))));
    command.arg(geminga.get_program()).args(geminga.get_args());
    command
}
