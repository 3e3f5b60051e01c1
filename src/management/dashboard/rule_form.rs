//! Converts a link's rules to form fields and back, and describes them in text.
//!
//! The fields of rule `N` are named `rule.N.*`, and its target `K` is `url.K` with `weight.K`.

use jiff::Timestamp;

use super::context::PageContext;
use super::editor::{parse_list, parse_local_time};
use super::format::get_variant_name;
use crate::management::form::Form;
use crate::model::{Choice, Rule};
use crate::service::{Error, Result};

/// Higher than the limits on rules per link and targets per rule, so that `Services` reports the error.
const MAX_FIELD_INDEX: usize = 100;

pub(super) fn add_rule_fields(context: &PageContext, form: &mut Form, rules: &[Rule]) {
    for (index, rule) in rules.iter().enumerate() {
        let mut add_field =
            |name: &str, value: String| form.add_field(&format!("rule.{index}.{name}"), value);
        add_field("url.0", rule.url.clone().unwrap_or_default());
        for (target_index, choice) in rule.split.iter().enumerate() {
            add_field(&format!("url.{target_index}"), choice.url.clone());
            add_field(&format!("weight.{target_index}"), choice.weight.to_string());
        }
        rule.devices
            .iter()
            .for_each(|device| add_field("devices", get_variant_name(device)));
        rule.systems
            .iter()
            .for_each(|system| add_field("systems", get_variant_name(system)));
        add_field("countries", rule.countries.join(", "));
        add_field("languages", rule.languages.join(", "));
        // All rules are submitted when one changes, so the form must preserve the seconds of the
        // others.
        for (name, timestamp) in [("from", rule.from), ("until", rule.until)] {
            let text = timestamp
                .map(|timestamp| context.format_timestamp(timestamp.as_millisecond(), "%FT%T"));
            let text = text.unwrap_or_default();
            add_field(name, text.strip_suffix(":00").unwrap_or(&text).into());
        }
    }
}

/// Returns the rules that are non-empty and not marked for removal. A rule with a `position` gets
/// that position, and the others fill the remaining ones in their order.
pub(super) fn extract_rule_forms(form: &Form) -> Vec<Form> {
    let rule_fields = form.extract_prefixed("rule.");
    let get_position = |rule: &Form| rule.parse_number::<usize>("position").ok().flatten();
    let (mut moved_rules, mut rules): (Vec<_>, Vec<_>) = (0..MAX_FIELD_INDEX)
        .map(|index| rule_fields.extract_prefixed(&format!("{index}.")))
        .filter(|rule| !rule.has_field("remove") && !rule.pairs().is_empty())
        .partition(|rule| get_position(rule).is_some());
    moved_rules.sort_by_key(get_position);
    let mut min_index = 0;
    for rule in moved_rules {
        let requested_index = get_position(&rule).unwrap_or_default().saturating_sub(1);
        let index = requested_index.clamp(min_index, rules.len());
        rules.insert(index, rule);
        min_index = index + 1;
    }
    rules
}

/// Returns the URL and weight of each target of `rule` that has either.
fn extract_targets(rule: &Form) -> Vec<(&str, &str)> {
    let get_field = |name, index| rule.get(&format!("{name}.{index}")).trim();
    (0..MAX_FIELD_INDEX)
        .map(|index| (get_field("url", index), get_field("weight", index)))
        .filter(|target| *target != ("", ""))
        .collect()
}

/// Returns the targets of `rule`, followed by a blank one for a new target.
pub(super) fn list_target_rows(rule: &Form) -> Vec<(&str, &str)> {
    let mut rows = extract_targets(rule);
    rows.resize(rows.len().max(1) + 1, ("", ""));
    rows
}

/// Returns the rules of `form`, or `None` if they equal those of `original_form`.
pub(super) fn parse_changed_rules(
    context: &PageContext,
    form: &Form,
    original_form: &Form,
) -> Result<Option<Vec<Rule>>> {
    let rules = parse_rules(context, form)?;
    if rules == parse_rules(context, original_form)? {
        return Ok(None);
    }
    // Browsers send ISO 639 codes, so a language's name would never match.
    let is_language_code = |tag: &String| matches!(tag.find('-').unwrap_or(tag.len()), 2 | 3);
    match rules
        .iter()
        .position(|rule| !rule.languages.iter().all(is_language_code))
    {
        Some(index) => Err(Error::invalid_field(
            format!("rules[{index}].languages"),
            "must be tags such as de or pt-BR",
        )),
        None => Ok(Some(rules)),
    }
}

fn parse_rules(context: &PageContext, form: &Form) -> Result<Vec<Rule>> {
    let parse_rule = |(index, rule): (usize, &Form)| {
        let rule_error = |field_name, reason| {
            Error::invalid_field(format!("rules[{index}].{field_name}"), reason)
        };
        let targets = extract_targets(rule);
        if targets.is_empty() || targets.iter().any(|(url, _)| url.is_empty()) {
            return Err(rule_error("url", "is missing"));
        }
        if targets
            .iter()
            .any(|(url, _)| url.contains(char::is_whitespace))
        {
            return Err(rule_error(
                "url",
                "contains a space: give each target a field of its own",
            ));
        }
        let parse_choice = |&(url, weight): &(&str, &str)| {
            Some(Choice {
                url: url.to_owned(),
                weight: weight.parse().ok()?,
            })
        };
        let (url, split) = match targets[..] {
            [(url, "")] => (Some(url.to_owned()), Vec::new()),
            _ => {
                let split: Option<_> = targets.iter().map(parse_choice).collect();
                (
                    None,
                    split.ok_or_else(|| {
                        rule_error("split", "needs a weight of at most 65535 for each URL")
                    })?,
                )
            }
        };
        Ok(Rule {
            devices: rule.parse_variants("devices")?,
            systems: rule.parse_variants("systems")?,
            languages: parse_list(&rule.get("languages").replace(' ', ",")),
            countries: parse_list(&rule.get("countries").replace(' ', ",")),
            from: parse_local_time(context, rule, "from")
                .map_err(|reason| rule_error("from", reason))?,
            until: parse_local_time(context, rule, "until")
                .map_err(|reason| rule_error("until", reason))?,
            url,
            split,
        })
    };
    extract_rule_forms(form)
        .iter()
        .enumerate()
        .map(parse_rule)
        .collect()
}

/// Returns the conditions and the targets of `rule` as a sentence.
pub(super) fn describe_rule(context: &PageContext, rule: &Rule) -> String {
    let format_time = |time: Timestamp| context.format_time(time.as_millisecond());
    let conditions: [(&str, Vec<String>); 6] = [
        (
            "device",
            rule.devices.iter().map(get_variant_name).collect(),
        ),
        (
            "system",
            rule.systems.iter().map(get_variant_name).collect(),
        ),
        ("country", rule.countries.clone()),
        ("language", rule.languages.clone()),
        ("from", Vec::from_iter(rule.from.map(format_time))),
        ("until", Vec::from_iter(rule.until.map(format_time))),
    ];
    let conditions: Vec<_> = (conditions.iter().filter(|(_, values)| !values.is_empty()))
        .map(|(name, values)| format!("{name} {}", values.join(" or ")))
        .collect();
    let split =
        (rule.split.iter()).map(|choice| format!("{} (weight {})", choice.url, choice.weight));
    let targets = Vec::from_iter(rule.url.iter().cloned().chain(split)).join(", ");
    match conditions.is_empty() {
        true => format!("Always: {targets}"),
        false => format!("If {}: {targets}", conditions.join(", ")),
    }
}
