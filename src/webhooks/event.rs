//! Event types, and the construction of event messages.

use std::sync::atomic::{AtomicU32, Ordering};

use jiff::Timestamp;
use serde::Serialize;

use crate::model::{Millis, now_ms};
use crate::store::{self, OutboxMessage};

macro_rules! topics {
    ($($topic:ident = $name:literal,)*) => {
        /// A type of event.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Topic {
            $($topic,)*
        }

        impl Topic {
            pub const NAMES: &[&str] = &[$($name,)*];

            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }
    };
}

topics! {
    LinkCreated = "link.created",
    LinkChanged = "link.changed",
    LinkDeleted = "link.deleted",
    LinkBlocked = "link.blocked",
    LinkBroken = "link.broken",
    LinkReported = "link.reported",
    CampaignChanged = "campaign.changed",
    CampaignDeleted = "campaign.deleted",
    CodeCollisions = "alert.code_collisions",
    IdAllocator = "alert.id_allocator",
    ClickSpool = "alert.click_spool",
}

/// Whether the event type `name` is withheld from endpoints that are scoped to an owner.
pub(super) fn is_admin_only(name: &str) -> bool {
    name.starts_with("alert.") || name == Topic::LinkReported.name()
}

/// Builds the message for an event of `event_type`, timestamped now.
pub(super) fn build_message(event_type: &str, data: impl Serialize) -> OutboxMessage {
    #[derive(Serialize)]
    struct EventPayload<'a, T> {
        r#type: &'a str,
        timestamp: Timestamp,
        data: T,
    }

    // Orders one node's events within the same millisecond.
    static NEXT_SEQUENCE: AtomicU32 = AtomicU32::new(0);
    let (sequence, timestamp) = (
        NEXT_SEQUENCE.fetch_add(1, Ordering::Relaxed),
        Timestamp::from_millisecond(now_ms()).unwrap_or_default(),
    );
    let (now, random) = (timestamp.as_millisecond(), store::generate_random_id());
    let body = EventPayload {
        r#type: event_type,
        timestamp,
        data,
    };
    OutboxMessage {
        id: format!("{}{sequence:08x}{random:016x}", format_id_prefix(now)),
        body: serde_json::to_string(&body).expect("an event's keys are strings"),
        attempts: 0,
        due_at: now,
    }
}

/// Returns the message id prefix for `timestamp_ms`. It sorts after the id of every earlier
/// message, and before all others.
pub(super) fn format_id_prefix(timestamp_ms: Millis) -> String {
    format!("msg_{timestamp_ms:012x}")
}
