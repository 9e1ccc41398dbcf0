//! What is the same for every command: its type number and its conversion into [`Command`].

use super::proto::base_command::Type;
use super::{Command, proto};

macro_rules! commands {
    ($($number:literal => $variant:ident($body:ident),)*) => {
        impl Command {
            /// The command's type, which is also its field number in `BaseCommand`.
            pub(super) fn number(&self) -> u8 {
                match self {
                    $(Self::$variant(_) => $number,)*
                }
            }
        }

        $(impl From<proto::$body> for Command {
            #[inline]
            fn from(body: proto::$body) -> Self {
                Self::$variant(body.into())
            }
        })*
    };
}

include!(concat!(env!("OUT_DIR"), "/commands.rs"));

impl Command {
    /// The name of the command's type, such as `SEND_RECEIPT`.
    pub fn name(&self) -> &'static str {
        Type::try_from(i32::from(self.number()))
            .expect("every command has a type")
            .as_str_name()
    }
}

impl proto::CommandConnect {
    /// Whether it opens the link of a Geminga cluster's replicators.
    pub fn is_from_another_cluster(&self) -> bool {
        let features = self.feature_flags.unwrap_or_default();
        self.client_version.starts_with("Geminga") && features.supports_repl_dedup_by_lid_and_eid()
    }
}

// Commands are moved about once per message; the build script boxes the large ones.
const _: () = assert!(size_of::<Command>() <= 176);
