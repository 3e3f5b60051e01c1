//! Endpoint administration, shared by the API and the CLI.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::sender::{DeliveryError, WebhookSender};
use super::{Topic, Webhooks, event};
use crate::http_client;
use crate::model::{Millis, Owner, now_ms};
use crate::store::{self, DbConnection, Endpoint, EndpointHealth, OutboxMessage, QueryTimeout};

pub(super) const MAX_ENDPOINTS: usize = 32;
const MAX_URL_BYTES: usize = 2048;
const SECRET_BYTES: usize = 32;
const TEST_EVENT_TYPE: &str = "webhook.test";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{field} {reason}")]
    Invalid { field: &'static str, reason: String },
    #[error("there are {MAX_ENDPOINTS} webhooks already, which is the limit")]
    TooMany,
    #[error("there is no such webhook")]
    NotFound,
    #[error(transparent)]
    Store(#[from] store::Error),
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewEndpoint {
    pub url: String,
    /// Event types such as `link.created`, or prefixes such as `alert.*`. Empty subscribes to all
    /// types.
    #[serde(default)]
    pub events: Vec<String>,
    /// Only events about this owner's links, and no reports or alerts.
    pub owner: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct EndpointView {
    pub id: String,
    pub url: String,
    /// Empty if the endpoint subscribes to all event types.
    pub events: Vec<String>,
    pub owner: Option<String>,
    /// The signing secret. It is returned only once, when the endpoint is added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    /// The endpoint responded with 410, and receives nothing until it is resumed.
    pub disabled: bool,
    /// The number of messages that the endpoint has not accepted yet.
    pub waiting: i64,
    /// The number of messages discarded without delivery.
    pub dropped: i64,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub last_delivery_at: Option<Timestamp>,
    /// The latest failed attempts, newest first.
    pub failures: Vec<Failure>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    pub message_id: String,
    pub attempt: i64,
    /// Null if no response was received.
    pub status: Option<u16>,
    pub error: String,
}

/// The result of sending a test event.
#[derive(Serialize, ToSchema)]
pub struct Trial {
    pub delivered: bool,
    pub error: Option<String>,
}

impl Webhooks {
    pub fn add_endpoint(&self, new_endpoint: NewEndpoint) -> Result<EndpointView, Error> {
        let endpoint = new_endpoint.validate()?;
        let view = self.store.write(QueryTimeout::Interactive, |db| {
            db.lock_installation()?;
            if db.list_endpoints()?.len() >= MAX_ENDPOINTS {
                return Err(Error::TooMany);
            }
            db.add_endpoint(&endpoint)?;
            let view = load_endpoint_view(db, endpoint.clone())?.ok_or(Error::NotFound)?;
            db.log_access_change()?;
            Ok(view)
        })?;
        let secret = Some(format!("whsec_{}", BASE64_STANDARD.encode(endpoint.secret)));
        Ok(EndpointView { secret, ..view })
    }

    pub fn list_endpoints(&self) -> Result<Vec<EndpointView>, Error> {
        Ok(self.store.read(QueryTimeout::Background, |db| {
            let endpoints = db.list_endpoints()?.into_iter();
            endpoints
                .filter_map(|endpoint| load_endpoint_view(db, endpoint).transpose())
                .collect()
        })?)
    }

    pub fn get_endpoint(&self, id: &str) -> Result<EndpointView, Error> {
        let endpoint = self.find_endpoint(id)?;
        let view = self.store.read(QueryTimeout::Background, |db| {
            load_endpoint_view(db, endpoint.clone())
        })?;
        view.ok_or(Error::NotFound)
    }

    /// Removes the endpoint. Its pending messages are never sent.
    pub fn remove_endpoint(&self, id: &str) -> Result<(), Error> {
        self.update_endpoint(id, |db| db.remove_endpoint(id))
    }

    /// Re-enables the endpoint, and makes all its pending messages due now.
    pub fn resume_endpoint(&self, id: &str) -> Result<(), Error> {
        self.update_endpoint(id, |db| db.resume_endpoint(id, now_ms()))
    }

    /// Sends one test event from this process, without retries, and waits for the response.
    pub fn test_endpoint(&self, id: &str) -> Result<Trial, Error> {
        let message = event::build_message(TEST_EVENT_TYPE, serde_json::json!({ "webhook": id }));
        let error = WebhookSender::new(self.find_endpoint(id)?)
            .send_message(&message)
            .err();
        Ok(Trial {
            delivered: error.is_none(),
            error: error.map(|error| error.reason),
        })
    }

    fn find_endpoint(&self, id: &str) -> Result<Endpoint, Error> {
        let endpoints = self
            .store
            .read(QueryTimeout::Interactive, |db| db.list_endpoints())?;
        (endpoints.into_iter().find(|endpoint| endpoint.id == id)).ok_or(Error::NotFound)
    }

    fn update_endpoint(
        &self,
        id: &str,
        update: impl Fn(&mut DbConnection) -> store::Result<()>,
    ) -> Result<(), Error> {
        self.find_endpoint(id)?;
        self.store.write(QueryTimeout::Background, |db| {
            update(db).and_then(|()| db.log_access_change())
        })?;
        Ok(())
    }
}

impl NewEndpoint {
    fn validate(self) -> Result<Endpoint, Error> {
        let invalid_field = |field, reason: &str| Error::Invalid {
            field,
            reason: reason.to_owned(),
        };
        let url = http_client::parse_endpoint_url(&self.url)
            .map_err(|reason| invalid_field("url", reason))?;
        if url.as_str().len() > MAX_URL_BYTES {
            return Err(invalid_field(
                "url",
                &format!("is longer than {MAX_URL_BYTES} bytes"),
            ));
        }
        let owner = self.owner.map(|name| name.parse::<Owner>()).transpose();
        let owner = owner.map_err(|reason| invalid_field("owner", reason))?;
        let is_permitted = |name: &&str| owner.is_none() || !event::is_admin_only(name);
        let permitted_topics: Vec<_> = Topic::NAMES.iter().copied().filter(is_permitted).collect();
        let mut events = Vec::new();
        for pattern in &self.events {
            let prefix = pattern.strip_suffix('*');
            let matches_pattern =
                |name: &&&str| prefix.map_or(*name == pattern, |prefix| name.starts_with(prefix));
            let previous_count = events.len();
            events.extend(permitted_topics.iter().filter(matches_pattern).copied());
            if events.len() == previous_count {
                let qualifier = owner.as_ref().map_or("", |_| " where there is an owner");
                let reason = format!(
                    "may contain only these types{qualifier}: {}",
                    permitted_topics.join(", ")
                );
                return Err(invalid_field("events", &reason));
            }
        }
        events.sort_unstable();
        events.dedup();
        let mut secret = vec![0; SECRET_BYTES];
        getrandom::fill(&mut secret).expect("the system has no source of randomness");
        Ok(Endpoint {
            id: format!("wh_{:016x}", store::generate_random_id()),
            url: url.into(),
            secret,
            events: events.into_iter().map(str::to_owned).collect(),
            owner,
            created_at: now_ms(),
            is_disabled: false,
        })
    }
}

impl Failure {
    pub(super) fn new(message: &OutboxMessage, error: DeliveryError) -> Self {
        Self {
            at: to_timestamp(now_ms()),
            message_id: message.id.clone(),
            attempt: message.attempts,
            status: error.status,
            error: error.reason,
        }
    }

    pub(super) fn parse_history(health: &EndpointHealth) -> Vec<Self> {
        serde_json::from_str(&health.recent_failures_json).unwrap_or_default()
    }
}

/// Returns `None` if the endpoint was removed concurrently.
fn load_endpoint_view(
    db: &mut DbConnection,
    endpoint: Endpoint,
) -> store::Result<Option<EndpointView>> {
    Ok(db
        .get_endpoint_health(&endpoint.id)?
        .map(|(health, pending_count)| EndpointView {
            id: endpoint.id,
            url: endpoint.url,
            events: endpoint.events,
            owner: endpoint.owner.map(|owner| owner.to_string()),
            secret: None,
            created_at: to_timestamp(endpoint.created_at),
            disabled: endpoint.is_disabled,
            waiting: pending_count,
            dropped: health.dropped_count,
            last_delivery_at: health.delivered_at.map(to_timestamp),
            failures: Failure::parse_history(&health),
        }))
}

fn to_timestamp(timestamp_ms: Millis) -> Timestamp {
    Timestamp::from_millisecond(timestamp_ms).unwrap_or_default()
}
