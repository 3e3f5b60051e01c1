//! Converts a link to a form, and a submitted form to the fields of a create or an edit.
//!
//! The form carries its original values, and only fields that differ from them are applied, so
//! saving does not overwrite a concurrent change to another field. All rules count as one field.

use askama::Template;
use jiff::{Timestamp, civil};

use super::context::{HandlerResult, PageContext};
use super::page::{self, PageError};
use super::{link_card, rule_form, utm};
use crate::management::form::Form;
use crate::model::{Kind, Link, LinkKey, Millis, Status};
use crate::service::field_table::{FieldInput, FieldValue, LINK_FIELDS};
use crate::service::{Error, Fields, Result};

/// The value format of `datetime-local` inputs.
const LOCAL_TIME_FORMAT: &str = "%Y-%m-%dT%H:%M";

#[rustfmt::skip]
pub(super) const STATUS_OPTIONS: [(&str, &str); 4] = [
    ("", "302, temporary"), ("301", "301, permanent"),
    ("307", "307, temporary, keeps the method"), ("308", "308, permanent, keeps the method"),
];
#[rustfmt::skip]
pub(super) const DEVICE_OPTIONS: [(&str, &str); 4] = [
    ("desktop", "Desktop"), ("mobile", "Mobile"), ("tablet", "Tablet"), ("other", "Other"),
];
#[rustfmt::skip]
pub(super) const SYSTEM_OPTIONS: [(&str, &str); 7] = [
    ("android", "Android"), ("ios", "iOS"), ("windows", "Windows"), ("macos", "macOS"),
    ("linux", "Linux"), ("chromeos", "ChromeOS"), ("other", "Other"),
];

/// The state of the fields in `options.html`.
pub(super) struct LinkEditor<'a> {
    pub form: Form,
    pub error: Option<&'a PageError>,
    pub default_host: &'a str,
    pub hosts: Vec<String>,
    /// The last is blank, for a new rule.
    pub rules: Vec<Form>,
    /// The URL-encoded values that the form initially displayed. Empty for a new link.
    pub original_form: String,
    pub has_password: bool,
}

#[derive(Template)]
#[template(path = "edit.html", config = "src/management/dashboard/askama.toml")]
struct EditPage<'a> {
    context: &'a PageContext<'a>,
    label: String,
    query: String,
    /// Whether the link was renamed or deleted after the form was opened.
    is_missing: bool,
    editor: LinkEditor<'a>,
}

impl<'a> LinkEditor<'a> {
    pub fn new(context: &'a PageContext, form: Form, error: Option<&'a PageError>) -> Self {
        let domains = context.services.domains.list_domains().unwrap_or_default();
        let custom_domains = domains.into_iter().filter(|domain| {
            let is_allowed = |domain| {
                context
                    .services
                    .targets
                    .check_domain_access(&context.principal, &domain)
                    .is_ok()
            };
            // Without the link's current domain as an option, saving would move the link.
            !domain.is_default
                && (form.has_value("domain", &domain.host)
                    || domain.host.parse().is_ok_and(is_allowed))
        });
        let mut rules = rule_form::extract_rule_forms(&form);
        rules.push(Form::default());
        Self {
            default_host: context.services.targets.base_url().host(),
            hosts: custom_domains.map(|domain| domain.host).collect(),
            original_form: form.get("was").to_owned(),
            has_password: false,
            rules,
            form,
            error,
        }
    }

    pub fn has_field_error(&self, field: &str) -> bool {
        self.error.is_some_and(|error| error.field_name() == field)
    }

    /// Whether any field other than the URL has a value.
    pub fn has_options(&self) -> bool {
        self.form.pairs().iter().any(|(name, _)| name != "url")
    }
}

pub(super) fn show_edit_page(context: &PageContext) -> HandlerResult {
    let link = context.load_link()?;
    let mut form = link_to_form(context, &link);
    form.add_field("was", form.to_query_string());
    render_edit_page(context, &link, form, None)
}

pub(super) fn save_link(context: &PageContext) -> HandlerResult {
    let (links, principal) = (&context.services.links, &context.principal);
    let form = context.form();
    let key = match form.get_trimmed("currentCode") {
        Some(code) => links.parse_link_key(Some(context.query.get("domain")), &code),
        None => context.parse_link_key(),
    };
    let original_form = Form::parse(form.get("was").as_bytes());
    let edit_link = |key: LinkKey| {
        links.edit_link(
            principal,
            &key,
            &parse_changed_fields(context, &form, &original_form)?,
        )
    };
    let error = match key.clone().and_then(edit_link) {
        Ok(link) => {
            let url = format!("/admin/link?{}", link_card::build_link_query(&link));
            return Ok(page::redirect_with_notice(
                &context.append_time_zone(&url),
                "saved",
            ));
        }
        Err(error) => PageError::from(error),
    };
    let link = key.and_then(|key| links.get_link(principal, &key));
    if let Ok(link) = &link {
        return render_edit_page(context, link, form, Some(&error));
    }
    let code = context.query.get("code");
    let page = EditPage {
        context,
        label: code.to_owned(),
        query: link_card::encode_link_query(code, context.query.find("domain")),
        is_missing: matches!(link, Err(Error::NotFound)),
        editor: LinkEditor {
            has_password: form.has_field("noPassword"),
            ..LinkEditor::new(context, form, Some(&error))
        },
    };
    context.render_page(&format!("Edit {code}"), Some(&error), &page)
}

fn render_edit_page(
    context: &PageContext,
    link: &Link,
    form: Form,
    error: Option<&PageError>,
) -> HandlerResult {
    let page = EditPage {
        context,
        label: link_card::format_link_label(&context.services.targets.build_short_url(link)),
        query: link_card::build_link_query(link),
        is_missing: false,
        editor: LinkEditor {
            has_password: link.options.password.is_some(),
            ..LinkEditor::new(context, form, error)
        },
    };
    context.render_page(&format!("Edit {}", page.label), error, &page)
}

fn link_to_form(context: &PageContext, link: &Link) -> Form {
    let (mut form, options) = (Form::default(), &link.options);
    let format_local_time = |timestamp: Option<Millis>| {
        timestamp.map_or_else(String::new, |timestamp| {
            context.format_timestamp(timestamp, LOCAL_TIME_FORMAT)
        })
    };
    form.add_field("url", link.target.as_str());
    utm::add_utm_fields(&mut form, link.target.as_str());
    form.add_field("alias", link.code.as_str());
    form.add_field("domain", link.domain.host().unwrap_or_default());
    form.add_field("tags", format_tags(link.tags.as_slice()));
    form.add_field("startsAt", format_local_time(options.starts_at));
    form.add_field("expiresAt", format_local_time(link.expires_at));
    if let Some(max_clicks) = options.max_clicks {
        form.add_field("maxClicks", max_clicks);
    }
    if options.status != Status::default() {
        form.add_field("status", options.status.as_u16());
    }
    if options.kind == Kind::Route {
        form.add_field("kind", "on");
    }
    for field in LINK_FIELDS {
        match (field.input, (field.get_value)(link)) {
            (FieldInput::Flag { .. }, FieldValue::Flag(true)) => form.add_field(field.name, "on"),
            // A text input strips line breaks, which would be detected as an edit.
            (FieldInput::Text { .. }, FieldValue::Text(Some(text))) => {
                form.add_field(field.name, text.replace(['\r', '\n'], " "))
            }
            _ => {}
        }
    }
    rule_form::add_rule_fields(context, &mut form, options.rules.as_slice());
    form
}

/// Returns the fields whose values in `form` differ from `original_form`.
pub(super) fn parse_changed_fields(
    context: &PageContext,
    form: &Form,
    original_form: &Form,
) -> Result<Fields> {
    let has_changed = |name| form.get(name) != original_form.get(name);
    let changed_text = |name| has_changed(name).then(|| form.get_trimmed(name));
    let changed_flag = |name| has_changed(name).then(|| Some(form.has_field(name)));
    let changed_time = |name| {
        let timestamp = parse_local_time(context, form, name)
            .map_err(|reason| Error::invalid_field(name, reason))?;
        Ok::<_, Error>(has_changed(name).then(|| timestamp.map(|timestamp| timestamp.to_string())))
    };
    let status = form.parse_number::<u16>("status")?.map(Status::try_from);
    let status = (status.transpose()).map_err(|error| Error::invalid_field("status", error))?;
    let rules = rule_form::parse_changed_rules(context, form, original_form)?;
    let url = utm::build_target_url(form, original_form);
    let mut fields = Fields {
        url: (url != original_form.get_trimmed("url")).then_some(url),
        alias: changed_text("alias").map(Option::unwrap_or_default),
        domain: changed_text("domain"),
        kind: has_changed("kind").then(|| form.has_field("kind").then_some(Kind::Route)),
        expires_at: changed_time("expiresAt")?,
        starts_at: changed_time("startsAt")?,
        tags: has_changed("tags").then(|| Some(parse_list(form.get("tags")))),
        status: has_changed("status").then_some(status),
        max_clicks: has_changed("maxClicks").then_some(form.parse_number("maxClicks")?),
        password: match form.get("password") {
            "" => form.has_field("noPassword").then_some(None),
            password => Some(Some(password.to_owned())),
        },
        rules: rules.map(Some),
        code_length: form.parse_number("codeLength")?,
        ..Fields::default()
    };
    for field in LINK_FIELDS {
        match field.input {
            FieldInput::Flag { set, .. } => set(&mut fields, changed_flag(field.name)),
            FieldInput::Text { set, .. } => set(&mut fields, changed_text(field.name)),
            FieldInput::Custom => {}
        }
    }
    Ok(fields)
}

pub(super) fn parse_local_time(
    context: &PageContext,
    form: &Form,
    name: &str,
) -> Result<Option<Timestamp>, &'static str> {
    let parse_timestamp = |text: String| {
        context
            .time_zone
            .to_timestamp(text.parse::<civil::DateTime>()?)
    };
    (form.get_trimmed(name).map(parse_timestamp).transpose()).or(Err("must be a date and a time"))
}

/// Joins `tags` with commas, or serializes them as JSON if [`parse_list`] would not round-trip the
/// result.
fn format_tags(tags: &[String]) -> String {
    let joined = tags.join(", ");
    match parse_list(&joined) == tags && !joined.contains(['\r', '\n']) {
        true => joined,
        false => serde_json::json!(tags).to_string(),
    }
}

pub(super) fn parse_list(text: &str) -> Vec<String> {
    serde_json::from_str(text).unwrap_or_else(|_| {
        let items = text.split(',').map(str::trim);
        items
            .filter(|item| !item.is_empty())
            .map(Into::into)
            .collect()
    })
}
