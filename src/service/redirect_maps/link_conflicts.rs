//! Detects an exact rule and a link that have the same path. The rule would hide the link, so the
//! later of the two is rejected.

use super::RedirectMapService;
use crate::model::{Code, Domain, Link, LinkKey, LinkState};
use crate::redirect_map::{Diagnostic, MapRequest, MatchBuffers};
use crate::resolver::domain_registry::ActiveMap;
use crate::service::{Error, Result, TargetValidator};
use crate::store::{Change, DbConnection, QueryTimeout};

const KEYS_PER_QUERY: usize = 10_000;

impl RedirectMapService {
    /// Returns an error for each rule of `map` that would hide a link of `domain`.
    pub(super) fn find_link_conflicts(
        &self,
        map: &ActiveMap,
        domain: &Domain,
    ) -> Result<Vec<Diagnostic>> {
        let (mut errors, mut buffers) = (Vec::new(), MatchBuffers::default());
        for keys in self
            .find_candidate_keys(map, domain)?
            .chunks(KEYS_PER_QUERY)
        {
            let links = self
                .core
                .store
                .read_snapshot(QueryTimeout::Background, |db| {
                    db.prefer_indexes()?;
                    db.get_links_by_keys(keys)
                })?;
            for link in links.iter().filter(|link| link.state != LinkState::Deleted) {
                if let Some(line) = find_hiding_rule(map, &link.code, &mut buffers) {
                    let message = format!(
                        "the source is the link {}: delete the link or the rule",
                        self.targets.build_short_url(link)
                    );
                    errors.push(Diagnostic::error(line, message));
                }
            }
        }
        Ok(errors)
    }

    /// Returns a superset of the keys of the hidden links. It iterates over the rules or the links,
    /// whichever are fewer. Only the links can be iterated for a rule that ignores letter case.
    fn find_candidate_keys(&self, map: &ActiveMap, domain: &Domain) -> Result<Vec<LinkKey>> {
        let (store, rule_count) = (&self.core.store, map.rules.rule_count() as i64);
        let link_count = store.read(QueryTimeout::Background, |db| db.count_links(rule_count))?;
        if link_count >= rule_count && !map.rules.rules().has_case_insensitive_path() {
            let codes =
                (map.rules.iter_exact_paths()).filter_map(|path| Code::parse(&path[1..]).ok());
            return Ok(codes
                .map(|code| LinkKey::new_exact(domain, &code))
                .collect());
        }
        let (mut keys, mut buffers) = (Vec::new(), MatchBuffers::default());
        let mut check_key = |key: &str| {
            if is_key_hidden(map, domain, key, &mut buffers) {
                keys.push(LinkKey::new_unchecked(key));
            }
        };
        let mut cursor = Some(String::new());
        while let Some(after_key) = cursor {
            cursor = store.read(QueryTimeout::Background, |db| {
                db.scan_keys(false, &after_key, KEYS_PER_QUERY as i64, &mut check_key)
            })?;
        }
        Ok(keys)
    }
}

impl TargetValidator {
    /// Rejects `link` if a rule of its domain's map would hide it.
    pub(in crate::service) fn check_link_for_conflict(&self, link: &Link) -> Result<()> {
        // A generated code is not known yet. It is too random to be the source of a rule.
        if !link.code.as_str().is_empty()
            && let Some(map) = self.domains.get_served_map_by_domain(&link.domain)?
            && let Some(line) = find_hiding_rule(&map, &link.code, &mut MatchBuffers::default())
        {
            return Err(Error::Conflict(format!(
                "the alias is the source of a rule, on line {line} of the redirect map of {}",
                map.host
            )));
        }
        Ok(())
    }
}

/// Whether a link that `map` would hide has changed after `log_position`. No alias can be committed
/// from this call until the transaction ends.
pub(super) fn has_new_link_conflict(
    db: &mut DbConnection,
    map: &ActiveMap,
    domain: &Domain,
    log_position: i64,
) -> Result<bool> {
    let last_position = db.lock_log_position()?;
    let entries = db.read_log_entries(log_position, last_position)?;
    let mut buffers = MatchBuffers::default();
    Ok(entries.iter().flat_map(|entry| entry.changes()).any(|change| {
        matches!(change, Change::Link(key) if is_key_hidden(map, domain, key, &mut buffers))
    }))
}

fn is_key_hidden(map: &ActiveMap, domain: &Domain, key: &str, buffers: &mut MatchBuffers) -> bool {
    let (code, host) = key
        .split_once('@')
        .map_or((key, None), |(code, host)| (code, Some(host)));
    host == domain.host() && find_hiding_rule(map, &Code::new_unchecked(code), buffers).is_some()
}

/// Returns the line of the exact rule that matches the path of `code`.
fn find_hiding_rule(map: &ActiveMap, code: &Code, buffers: &mut MatchBuffers) -> Option<u32> {
    let path = format!("/{}", code.encode_path());
    let request = MapRequest::from_target(map.host.as_bytes(), path.as_bytes());
    let rule_index = map.rules.find_exact(buffers, request)?.rule_index;
    Some(map.rules.get_rule(rule_index)?.line)
}
