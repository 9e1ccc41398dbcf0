//! The file system under a directory, and what is wrong with its kind or its options.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use super::field_of;

#[derive(Debug, PartialEq)]
pub(super) struct Mount {
    pub kind: String,
    /// A device's path, if it has one.
    pub source: PathBuf,
    options: Vec<String>,
}

impl Mount {
    /// `None` where `/proc` does not tell.
    pub fn under(dir: &Path) -> Option<Mount> {
        let open = File::open(dir).ok()?;
        let id = field_of(
            &format!("/proc/self/fdinfo/{}", open.as_raw_fd()),
            "mnt_id:",
        )?;
        let table = std::fs::read("/proc/self/mountinfo").ok()?;
        Mount::find(&String::from_utf8_lossy(&table), &id)
    }

    /// Spaces within a field are escaped, and the fields that matter follow a lone hyphen.
    fn find(table: &str, id: &str) -> Option<Mount> {
        let line = (table.lines()).find(|line| line.split(' ').next() == Some(id))?;
        let mut fields = line.split_once(" - ")?.1.split(' ');
        Some(Mount {
            kind: fields.next()?.to_owned(),
            source: fields.next()?.into(),
            options: fields.next()?.split(',').map(str::to_owned).collect(),
        })
    }

    /// It ends with what to change.
    pub fn problem(&self) -> Option<String> {
        const UNSYNCED: [&str; 4] = ["nobarrier", "barrier=0", "volatile", "fsync=volatile"];
        if let Some(option) = (self.options.iter()).find(|it| UNSYNCED.contains(&it.as_str())) {
            return Some(format!(
                "it is mounted with {option}, so a power cut can lose acknowledged messages: mount it \
                 without"
            ));
        }
        let problem = match self.kind.split('.').next()? {
            "overlay" => "what a container writes there goes when it does: mount a volume",
            "btrfs" | "zfs" | "bcachefs" => {
                "it copies on write, which slows synced writes and can keep a full disk from draining: \
                 use ext4 or XFS"
            }
            "nfs" | "nfs4" | "cifs" | "smb3" | "ceph" | "9p" | "virtiofs" | "fuse" | "fuseblk" => {
                "another program decides whether a sync reaches a disk: use ext4 or XFS on a block device"
            }
            _ => return None,
        };
        Some(problem.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_found_by_its_id_and_judged_by_its_kind_and_options() {
        let table = "\
            3 1 8:1 / / rw,relatime shared:1 master:2 - ext4 /dev/sda1 rw,discard\n\
            31 3 8:17 / /a\\040-\\040b rw - ext4 /dev/sdb1 rw,nobarrier\n\
            32 3 0:50 / /c rw - overlay overlay rw,lowerdir=/volatile,upperdir=/u\n\
            33 3 0:51 / /d rw - fuse.sshfs me@host: rw\n\
            34 3 0:52 /@data /e rw - btrfs /dev/sdc rw\n";
        let mount = |id| Mount::find(table, id).unwrap();
        assert_eq!(
            (mount("3").problem(), Mount::find(table, "1")),
            (None, None)
        );
        assert_eq!(mount("34").source, Path::new("/dev/sdc"));
        for (id, words) in [
            ("31", "nobarrier"),
            ("32", "a volume"),
            ("33", "another program"),
            ("34", "copies on write"),
        ] {
            assert!(mount(id).problem().unwrap().contains(words), "{id}");
        }
    }
}
