//! Compares a row with the stored link that has its code. Only the fields that the row has count.

use super::validation::ImportedLink;
use crate::model::{Link, Millis};
use crate::service::field_table::{Column, FieldValue, LINK_FIELDS};

/// `new` is the link that the row would create. `added_tags` are the import's own tags, which `new`
/// has. Returns the name of the first field that differs.
pub fn find_differing_field(
    imported: &ImportedLink,
    (new, stored): (&Link, &Link),
    added_tags: &[String],
) -> Option<&'static str> {
    let has_tag = |tag: &String| stored.tags.as_slice().contains(tag);
    let has_password = |password: &String| {
        let hash = stored.options.password.as_ref();
        hash.is_some_and(|hash| hash.verify_password(password))
    };
    if new.target != stored.target {
        return Some("target");
    } else if (imported.created_at).is_some_and(|time| !is_same_time(time, stored.created_at)) {
        return Some("createdAt");
    } else if !added_tags.iter().all(has_tag) {
        return Some("tags");
    }
    let mut fields = LINK_FIELDS.iter().filter(|field| match field.column {
        Column::Disabled => imported.fields.disabled.is_some(),
        Column::Status => imported.fields.status.is_some(),
        Column::Kind => imported.fields.kind.is_some(),
        Column::PasswordHash => imported.password.is_some(),
        // These describe the link's history, or follow from other fields.
        Column::ConsumedClicks | Column::Dedupe | Column::HasPassword => false,
        column => imported.present_columns.contains(column),
    });
    let field =
        fields.find(|field| !is_same_value((field.get_value)(new), (field.get_value)(stored)));
    let password = imported.fields.password.as_ref().and_then(Option::as_ref);
    (field.map(|field| field.name)).or_else(|| {
        password
            .is_some_and(|text| !has_password(text))
            .then_some("password")
    })
}

fn is_same_value(new: FieldValue, stored: FieldValue) -> bool {
    match (new, stored) {
        (FieldValue::Time(Some(new)), FieldValue::Time(Some(stored))) => {
            is_same_time(new.as_millisecond(), stored.as_millisecond())
        }
        (FieldValue::Tags(new), FieldValue::Tags(stored)) => {
            new.len() == stored.len() && new.iter().all(|tag| stored.contains(tag))
        }
        _ => new == stored,
    }
}

/// A spreadsheet saves a time without its milliseconds, or without its seconds.
fn is_same_time(new: Millis, stored: Millis) -> bool {
    let is_rounded_to = |unit: Millis| new % unit == 0 && new.abs_diff(stored) < unit as u64;
    [1, 1_000, 60_000].into_iter().any(is_rounded_to)
}
