//! Webhook events for link changes.

use std::collections::BTreeMap;
use std::iter::once_with;

use serde::Serialize;
use serde_json::json;

use super::history::LinkChange;
use crate::model::{Link, LinkState};
use crate::service::{LinkService, LinkView};
use crate::store::{self, DbConnection};
use crate::webhooks::Topic;

impl LinkService {
    /// Adds an event for each link to the outbox, in `db`'s transaction: call it before
    /// `log_link_changes`. The payload is the link's API view plus the paired value's fields, such as
    /// `json!({ "reason": reason })`, or `()`.
    pub(in crate::service) fn emit_link_events<'a>(
        &self,
        db: &mut DbConnection,
        topic: Topic,
        links: impl IntoIterator<Item = (&'a Link, impl Serialize)>,
    ) -> store::Result<()> {
        #[derive(Serialize)]
        struct EventPayload<'a, T> {
            #[serde(flatten)]
            link: LinkView<'a>,
            #[serde(flatten)]
            extra_fields: T,
        }

        let events = links.into_iter().map(|(link, extra_fields)| {
            let (owner, link) = (&link.owner, LinkView::new(self, link));
            (owner, EventPayload { link, extra_fields })
        });
        self.webhooks.emit_events(db, topic, events)
    }

    pub(super) fn emit_change_events(
        &self,
        db: &mut DbConnection,
        changes: &[LinkChange],
    ) -> store::Result<()> {
        let (deletes, edits): (Vec<_>, Vec<_>) =
            (changes.iter()).partition(|change| change.new.state == LinkState::Deleted);
        let edit_events = (edits.into_iter()).map(|change| {
            (
                &change.new,
                json!({ "previous": LinkView::new(self, &change.old) }),
            )
        });
        self.emit_link_events(db, Topic::LinkChanged, edit_events)?;
        let delete_events = deletes.into_iter().map(|change| (&change.old, ()));
        self.emit_link_events(db, Topic::LinkDeleted, delete_events)
    }

    /// Emits one event per owner that lists all of that owner's `links`. One event per link would
    /// keep an endpoint busy for hours after a large campaign is edited.
    pub(super) fn emit_campaign_events(
        &self,
        db: &mut DbConnection,
        topic: Topic,
        tag: &str,
        links: &[Link],
    ) -> store::Result<()> {
        let links_by_owner = once_with(|| {
            let mut references = BTreeMap::<_, Vec<_>>::new();
            for link in links {
                let reference = json!({ "code": link.code.as_str(), "domain": link.domain.host() });
                references.entry(&link.owner).or_default().push(reference);
            }
            references
        });
        let to_event =
            |(owner, links)| (owner, json!({ "tag": tag, "owner": owner, "links": links }));
        self.webhooks
            .emit_events(db, topic, links_by_owner.flatten().map(to_event))
    }
}
