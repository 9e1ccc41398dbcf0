//! The doctor's findings, for a person or as JSON.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Check {
    Settings,
    Resources,
    Cpus,
    Memory,
    OpenFiles,
    FileSize,
    Io,
    Memlock,
    Directory,
    DirectIo,
    FileSystem,
    Space,
    SyncLatency,
    WriteCache,
    Devices,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    Ok,
    /// The server would start, but is slower or less safe than it could be.
    Warning,
    /// It would refuse to start, or soon stop.
    Failure,
}

#[derive(Serialize)]
struct Finding {
    check: Check,
    status: Status,
    /// Unless all is well, it ends with what to change.
    message: String,
}

#[derive(Default, Serialize)]
pub(super) struct Report {
    findings: Vec<Finding>,
}

impl Report {
    pub fn pass(&mut self, check: Check, message: impl fmt::Display) {
        self.add(check, Status::Ok, message);
    }

    pub fn warn(&mut self, check: Check, message: impl fmt::Display) {
        self.add(check, Status::Warning, message);
    }

    pub fn fail(&mut self, check: Check, message: impl fmt::Display) {
        self.add(check, Status::Failure, message);
    }

    /// Warns of the problem, or if there is none, says how things are.
    pub fn judge(&mut self, check: Check, state: String, problem: Option<String>) {
        match problem {
            Some(problem) => self.warn(check, format!("{state}; {problem}")),
            None => self.pass(check, state),
        }
    }

    fn add(&mut self, check: Check, status: Status, message: impl fmt::Display) {
        self.findings.push(Finding {
            check,
            status,
            message: format!("{message:#}"),
        });
    }

    pub fn append(&mut self, other: Report) {
        self.findings.extend(other.findings);
    }

    pub fn count(&self, status: Status) -> usize {
        (self.findings.iter().filter(|it| it.status == status)).count()
    }
}

/// The word that the JSON has.
fn name(value: impl Serialize) -> String {
    let value = serde_json::to_value(value).unwrap_or_default();
    value.as_str().unwrap_or_default().to_owned()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.findings.iter().try_for_each(|finding| {
            let (status, check) = (name(finding.status), name(finding.check));
            let message = finding.message.replace('\n', "\\n");
            writeln!(f, "{status:<7}  {check:<12}  {message}")
        })
    }
}
