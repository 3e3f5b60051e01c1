//! Restores forwarding when an alias below a path-forwarding link of the same owner is deleted.
//!
//! The alias's tombstone becomes a placeholder, which lookups skip. It still reserves the code.

use std::ops::ControlFlow;

use foldhash::HashMap;

use crate::model::{KeyCandidates, Link, LinkKey, LinkState};
use crate::store::{self, DbConnection};

/// Makes a placeholder of each tombstone in `links` whose path would otherwise reach a forwarding link
/// of its owner. The tombstone of a blocked link keeps responding with its warning.
pub(super) fn restore_forwarding(db: &mut DbConnection, links: &mut [Link]) -> store::Result<()> {
    let is_nested_tombstone = |link: &&mut Link| {
        link.state == LinkState::Deleted
            && link.options.block.is_none()
            && link.code.as_str().contains('/')
    };
    let tombstones = Vec::from_iter(links.iter_mut().filter(is_nested_tombstone));
    let prefix_keys = Vec::from_iter(tombstones.iter().map(|link| list_prefix_keys(link)));
    let parents = db.get_links_by_keys(&prefix_keys.concat())?;
    let forwarding_links: HashMap<_, _> = (parents.iter())
        .filter(|link| link.options.forward_path && !link.options.is_placeholder)
        .flat_map(|link| link.keys().map(move |key| (key, link)))
        .collect();
    for (tombstone, keys) in tombstones.into_iter().zip(prefix_keys) {
        let parent = keys.iter().find_map(|key| forwarding_links.get(key));
        tombstone.options.is_placeholder |= parent.is_some_and(|parent| {
            parent.owner == tombstone.owner && parent.state != LinkState::Deleted
        });
    }
    Ok(())
}

/// Returns the keys at which a link could forward the path of `link`, in priority order.
fn list_prefix_keys(link: &Link) -> Vec<LinkKey> {
    let mut keys = Vec::new();
    _ = KeyCandidates::default().for_each_candidate::<()>(
        &link.domain,
        link.code.as_str(),
        |candidate| {
            keys.extend(
                candidate
                    .path_suffix
                    .map(|_| LinkKey::new_unchecked(candidate.key)),
            );
            ControlFlow::Continue(())
        },
    );
    keys
}
