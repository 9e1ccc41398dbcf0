//! The disks under a directory, through partitions, LVM, RAID and loop devices, as sysfs has them.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{major, minor};

use super::mounts::Mount;
use super::text_of;

/// Stacks are a few deep. This only ends a circle, which a loop device's path can make when it means
/// another file in this mount namespace.
const DEPTH_MAX: usize = 16;

/// A platter takes 4 ms or more to come round, so it cannot store write after write this quickly.
const SPINNING_SYNC_MIN: Duration = Duration::from_millis(1);

/// A whole disk, by its directory in sysfs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Disk(PathBuf);

/// None, if the file system has no device or sysfs is hidden.
pub(super) fn disks_under(path: &Path) -> Vec<Disk> {
    device_of(path).map_or(Vec::new(), |device| disks_of(&device))
}

/// The directory in sysfs of the block device that holds a file.
fn device_of(path: &Path) -> Option<PathBuf> {
    let entry = |number| {
        let path = format!("/sys/dev/block/{}:{}", major(number), minor(number));
        Path::new(&path).canonicalize().ok()
    };
    entry(path.metadata().ok()?.dev()).or_else(|| {
        // Btrfs gives its files a number that no device has.
        let source = Mount::under(path)?.source.metadata().ok()?;
        entry(source.rdev()).filter(|_| source.file_type().is_block_device())
    })
}

fn disks_of(device: &Path) -> Vec<Disk> {
    let (mut level, mut disks) = (vec![device.to_owned()], Vec::new());
    for _ in 0..DEPTH_MAX {
        for device in std::mem::take(&mut level) {
            match devices_below(&device) {
                below if below.is_empty() => disks.push(Disk(device)),
                below => level.extend(below),
            }
        }
    }
    disks.sort();
    disks.dedup();
    disks
}

fn devices_below(device: &Path) -> Vec<PathBuf> {
    if device.join("partition").exists() {
        return Vec::from_iter(device.parent().map(Path::to_owned));
    }
    if let Some(file) = text_of(device.join("loop/backing_file")) {
        return Vec::from_iter(device_of(file.as_ref()));
    }
    entries(&device.join("slaves"))
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    (entries.filter_map(|entry| entry.path().canonicalize().ok())).collect()
}

impl Disk {
    pub fn name(&self) -> String {
        let name = self.0.file_name().unwrap_or_default();
        name.to_string_lossy().into_owned()
    }

    /// The namespaces of one NVMe drive are disks with the same hardware.
    pub fn shares_hardware_with(&self, other: &Disk) -> bool {
        let hardware = |disk: &Disk| disk.0.join("device").canonicalize().ok();
        self == other || hardware(self).is_some_and(|own| Some(own) == hardware(other))
    }

    /// How its cache is treated, and any sign that a sync may end with the bytes still there.
    pub fn cache(&self, sync_time: Option<Duration>) -> (String, Option<String>) {
        let name = self.name();
        let is_flushed = self.attribute("queue/write_cache").as_deref() == Some("write back");
        let scsi = entries(&self.0.join("device/scsi_disk"));
        let own_word = (scsi.iter().chain([&self.0])).find_map(|it| text_of(it.join("cache_type")));
        let is_virtual = name.starts_with("vd") || name.starts_with("xvd");
        let spins = !is_virtual && self.attribute("queue/rotational").as_deref() == Some("1");

        let state = match (is_flushed, is_virtual) {
            (true, true) => "has a write cache that each sync flushes, if its host passes that on",
            (true, false) => "has a write cache that each sync flushes",
            (false, _) => "is taken to have no volatile cache, and is never flushed",
        };
        let problem = if name.starts_with("zram") || name.starts_with("ram") {
            Some("it is memory, and keeps nothing through a restart: use a real disk".to_owned())
        } else if !is_flushed && own_word.is_some_and(|it| it.starts_with("write back")) {
            Some(format!(
                "it reports one itself, so unless that survives a power cut, write `write back` to \
                 /sys/block/{name}/queue/write_cache"
            ))
        } else if spins && sync_time.is_some_and(|time| time < SPINNING_SYNC_MIN) {
            Some(
                "it syncs faster than a disk can spin, so a cache answers for it: make sure that this \
                 survives a power cut, or turn it off"
                    .to_owned(),
            )
        } else {
            None
        };
        (format!("{name} {state}"), problem)
    }

    fn attribute(&self, name: &str) -> Option<String> {
        text_of(self.0.join(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Files, and links where the text starts with an arrow.
    fn sysfs(entries: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in entries {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            match text.strip_prefix("-> ") {
                Some(target) => std::os::unix::fs::symlink(root.path().join(target), path),
                None => std::fs::write(path, format!("{text}\n")),
            }
            .unwrap();
        }
        root
    }

    #[test]
    fn disks_are_found_through_volumes_arrays_partitions_and_namespaces() {
        let sysfs = sysfs(&[
            ("sda/sda1/partition", "1"),
            ("sda/sda2/partition", "2"),
            ("sdb/sdb1/partition", "1"),
            ("md0/slaves/sda1", "-> sda/sda1"),
            ("md0/slaves/sdb1", "-> sdb/sdb1"),
            ("dm-0/slaves/md0", "-> md0"),
            ("dm-0/slaves/sda2", "-> sda/sda2"),
            ("dm-1/slaves/dm-1", "-> dm-1"),
            ("nvme0/n1/device", "-> nvme0"),
            ("nvme0/n2/device", "-> nvme0"),
            ("nvme1/n1/device", "-> nvme1"),
        ]);
        let disks = |device| disks_of(&sysfs.path().join(device).canonicalize().unwrap());
        let names = |device| Vec::from_iter(disks(device).iter().map(Disk::name));
        assert_eq!(names("dm-0"), ["sda", "sdb"]);
        assert_eq!(names("dm-1"), [""; 0]);
        for (one, other, is_shared) in [
            ("sda/sda1", "sda/sda2", true),
            ("sda/sda1", "sdb/sdb1", false),
            ("nvme0/n1", "nvme0/n2", true),
            ("nvme0/n1", "nvme1/n1", false),
        ] {
            let found = disks(one)[0].shares_hardware_with(&disks(other)[0]);
            assert_eq!(found, is_shared, "{one} and {other}");
        }
    }

    #[test]
    fn a_cache_that_syncs_may_not_empty_is_suspect() {
        let sysfs = sysfs(&[
            ("sda/queue/write_cache", "write through"),
            ("sda/device/scsi_disk/0:0:0:0/cache_type", "write back"),
            ("sdb/queue/write_cache", "write back"),
            ("sdb/queue/rotational", "1"),
            ("sdc/queue/write_cache", "write through"),
            ("sdc/device/scsi_disk/2:0:0:0/cache_type", "write through"),
            ("vda/queue/write_cache", "write back"),
            ("vda/queue/rotational", "1"),
            ("vdb/queue/write_cache", "write through"),
            ("vdb/cache_type", "write back"),
        ]);
        for (name, micros, words) in [
            ("sda", 100, Some("/sys/block/sda/queue/write_cache")),
            ("sdb", 100, Some("faster than a disk can spin")),
            ("sdb", 9000, None),
            ("sdc", 100, None),
            ("vda", 100, None),
            ("vdb", 100, Some("reports one itself")),
            ("zram0", 10, Some("is memory")),
        ] {
            let disk = Disk(sysfs.path().join(name));
            let (_, problem) = disk.cache(Some(Duration::from_micros(micros)));
            assert_eq!(problem.is_some(), words.is_some(), "{name}: {problem:?}");
            assert!(
                problem
                    .unwrap_or_default()
                    .contains(words.unwrap_or_default())
            );
        }
    }
}
