//! Dashboard pages for API keys and domains.

use askama::Template;

use super::certificates::get_badge_class;
use super::context::{HandlerResult, PageContext};
use super::format::{capitalize, get_variant_name};
use super::host_page::{HostPage, build_return_url};
use super::page::{self, PageError};
use crate::management::form::Form;
use crate::service::{self, DomainTargets, DomainView, IssuedKey, KeyView, NewDomain, NewKey};

const KEYS_PATH: &str = "/admin/keys";
const DOMAINS_PATH: &str = "/admin/domains";
const ROLE_OPTIONS: [(&str, &str); 3] = [
    ("write", "Write own links"),
    ("read", "Read own links"),
    ("admin", "Admin"),
];

#[derive(Template)]
#[template(path = "keys.html", config = "src/management/dashboard/askama.toml")]
struct KeysPage<'a> {
    /// Each key with its formatted role and creation date.
    keys: Vec<(KeyView, String, String)>,
    issued: Option<IssuedKey>,
    form: Form,
    error: Option<&'a PageError>,
}

#[derive(Template)]
#[template(path = "domains.html", config = "src/management/dashboard/askama.toml")]
struct DomainsPage<'a> {
    hosts: HostPage<DomainView>,
    default_host: &'a str,
    /// `form` and `error`, unless they belong to a listed domain.
    add_form: Form,
    add_error: Option<&'a PageError>,
    form: Form,
    error: Option<&'a PageError>,
}

pub(super) fn show_keys_page(context: &PageContext) -> HandlerResult {
    render_keys_page(context, None, Form::default(), None)
}

/// Responds with the page instead of a redirect, because the secret must not appear in a URL.
pub(super) fn create_key(context: &PageContext) -> HandlerResult {
    let accounts = &context.services.accounts;
    let form = context.form();
    let new_key = NewKey {
        owner: form.get_trimmed("owner"),
        role: form.parse_variant("role")?,
        name: form.get_trimmed("name"),
    };
    // Without an owner, the key would have access to the administrator's links.
    let result = match new_key.owner {
        Some(_) => accounts.create_key(&context.principal, &new_key),
        None => Err(service::Error::invalid_field("owner", "is missing")),
    };
    match result {
        Ok(issued) => render_keys_page(context, Some(issued), Form::default(), None),
        Err(error) => render_keys_page(context, None, form, Some(&error.into())),
    }
}

pub(super) fn revoke_key(context: &PageContext) -> HandlerResult {
    let accounts = &context.services.accounts;
    match accounts.revoke_key(&context.principal, context.form().get("id"), false) {
        Ok(()) => Ok(page::redirect_with_notice(KEYS_PATH, "revoked")),
        Err(error) => render_keys_page(context, None, Form::default(), Some(&error.into())),
    }
}

fn render_keys_page(
    context: &PageContext,
    issued: Option<IssuedKey>,
    form: Form,
    error: Option<&PageError>,
) -> HandlerResult {
    let build_row = |key: KeyView| {
        let role = get_variant_name(&key.role);
        let date = context.format_date(key.created_at.as_millisecond());
        (key, capitalize(&role), date)
    };
    let keys = context.services.accounts.list_keys(&context.principal)?;
    let page = KeysPage {
        keys: keys.into_iter().rev().map(build_row).collect(),
        issued,
        form,
        error,
    };
    context.render_page("Keys", error, &page)
}

pub(super) fn show_domains_page(context: &PageContext) -> HandlerResult {
    render_domains_page(context, Form::default(), None)
}

pub(super) fn add_domain(context: &PageContext) -> HandlerResult {
    let service = &context.services.domains;
    let form = context.form();
    let new_domain = NewDomain {
        host: form.get("host").into(),
        root_url: form.get_trimmed("rootUrl"),
        not_found_url: form.get_trimmed("notFoundUrl"),
        owners: None,
    };
    let result = service.add_domain(&context.principal, &new_domain);
    finish_domain_action(context, result.map(|_| "registered"), form)
}

pub(super) fn edit_domain(context: &PageContext) -> HandlerResult {
    let service = &context.services.domains;
    let form = context.form();
    let get_changed_text =
        |name| (form.get(name) != form.get(&format!("was.{name}"))).then(|| form.get_trimmed(name));
    let targets = DomainTargets {
        root_url: get_changed_text("rootUrl"),
        not_found_url: get_changed_text("notFoundUrl"),
        owners: None,
    };
    let result = service.edit_domain(&context.principal, form.get("edited"), &targets);
    finish_domain_action(context, result.map(|_| "saved"), form)
}

pub(super) fn set_domain_owners(context: &PageContext) -> HandlerResult {
    let (service, form) = (&context.services.domains, context.form());
    let change = DomainTargets {
        owners: Some(parse_owners_field(&form)),
        ..DomainTargets::default()
    };
    let result = service.edit_domain(&context.principal, form.get("restricted"), &change);
    finish_domain_action(context, result.map(|_| "saved"), form)
}

/// Returns `None` if every line is blank.
fn parse_owners_field(form: &Form) -> Option<Vec<String>> {
    let names = form
        .get("owners")
        .lines()
        .filter(|line| !line.trim().is_empty());
    Some(Vec::from_iter(names.map(String::from))).filter(|names| !names.is_empty())
}

pub(super) fn remove_domain(context: &PageContext) -> HandlerResult {
    let service = &context.services.domains;
    let result = service.remove_domain(&context.principal, context.form().get("host"));
    finish_domain_action(context, result.map(|()| "removed"), Form::default())
}

fn finish_domain_action(
    context: &PageContext,
    notice: service::Result<&str>,
    form: Form,
) -> HandlerResult {
    match notice {
        Ok(notice) => Ok(page::redirect_with_notice(
            &build_return_url(context, DOMAINS_PATH),
            notice,
        )),
        Err(error) => render_domains_page(context, form, Some(&error.into())),
    }
}

fn is_form_of_domain(form: &Form, domain: &DomainView) -> bool {
    form.has_value("edited", &domain.host) || form.has_value("restricted", &domain.host)
}

impl DomainsPage<'_> {
    /// Returns the field `name` of a rejected edit of `domain`, or else `stored_value`.
    fn get_field<'a>(
        &'a self,
        domain: &DomainView,
        name: &str,
        stored_value: &'a Option<String>,
    ) -> &'a str {
        match self.form.has_value("edited", &domain.host) {
            true => self.form.get(name),
            false => stored_value.as_deref().unwrap_or_default(),
        }
    }
}

fn render_domains_page(
    context: &PageContext,
    form: Form,
    error: Option<&PageError>,
) -> HandlerResult {
    let service = &context.services.domains;
    let mut domains = service.list_domains_with_certificates(&context.principal)?;
    let is_domain_form = (domains.iter()).any(|domain| is_form_of_domain(&form, domain));
    if let Some(domain) = domains
        .iter_mut()
        .find(|domain| domain.host == form.get("restricted"))
    {
        domain.owners = parse_owners_field(&form);
    }
    // Newest first, so that a domain is on the first page after it is added.
    domains.reverse();
    let page = DomainsPage {
        default_host: context.services.targets.base_url().host(),
        hosts: HostPage::select_page(context, DOMAINS_PATH, domains, |domain| &domain.host)?,
        add_form: if is_domain_form {
            Form::default()
        } else {
            form.clone()
        },
        add_error: error.filter(|_| !is_domain_form),
        form,
        error,
    };
    context.render_page("Domains", error, &page)
}
