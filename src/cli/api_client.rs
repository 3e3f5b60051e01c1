//! The `--server` and `--api-key` flags, and the client for a node's API.
//!
//! An error never includes the key, or a password in the server's URL.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::ConfigBuilder;
use ureq::http::{self, Method};
use ureq::typestate::AgentScope;
use ureq::{Agent, AsSendBody, Body};
use url::Url;

use super::error::UsageError;
use super::output::print_to_stderr;
use super::{CommandResult, get_non_blank};
use crate::http_client;
use crate::management::api::TEAM_HEADER;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the node's timeout for a bulk request, plus an upload.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1_260);
/// A larger body is sent only after `100 Continue`, so that a rejection is not lost in a reset.
const MAX_IMMEDIATE_BODY_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
#[group(id = "remote")]
pub struct ServerArgs {
    /// A node's URL, whose API is used instead of the database
    // Parsed in `connect`, because a clap error would echo a password.
    #[arg(
        long,
        env = "CAROM_SERVER",
        hide_env_values = true,
        value_name = "URL",
        global = true
    )]
    server: Option<String>,

    /// The API key for --server
    #[arg(
        long,
        env = "CAROM_API_KEY",
        hide_env_values = true,
        value_name = "KEY",
        global = true
    )]
    api_key: Option<String>,

    /// The team to act for, if --api-key is a JWT
    #[arg(long, env = "CAROM_TEAM", value_name = "NAME", global = true)]
    team: Option<String>,

    #[command(flatten)]
    trust: TrustArgs,
}

#[derive(clap::Args, Default)]
#[group(id = "trust")]
pub struct TrustArgs {
    /// CA certificates for verifying an https:// --server [default: the system trust store]
    #[arg(long, env = "CAROM_CA_FILE", value_name = "FILE", global = true)]
    ca_file: Option<PathBuf>,
}

impl TrustArgs {
    /// Returns the configuration of a client for `--server`. `timeout` covers a whole request.
    pub fn build_agent_config(
        &self,
        timeout: Duration,
    ) -> Result<ConfigBuilder<AgentScope>, UsageError> {
        let config = http_client::build_agent_config(timeout, 1);
        let Some(path) = &self.ca_file else {
            return Ok(config);
        };
        let tls_config = http_client::load_tls_config(path)
            .map_err(|error| UsageError(format!("--ca-file {}: {error}", path.display())))?;
        Ok(config.tls_config(tls_config))
    }
}

pub struct ApiClient {
    agent: Agent,
    server_url: Url,
    authorization: http::HeaderValue,
    team: Option<http::HeaderValue>,
}

/// A request that has not been sent yet.
pub struct ApiCall<'a> {
    client: &'a ApiClient,
    url: Url,
    request: http::request::Builder,
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("cannot get a response from {origin}: {error}")]
    Transport { origin: String, error: ureq::Error },
    /// The server responded with problem details.
    #[error("{detail}")]
    Problem {
        status: u16,
        detail: String,
        field: Option<String>,
        body: Vec<u8>,
    },
    #[error(
        "{origin} responded with status {status} and a body that is not from carom's API: check --server"
    )]
    UnexpectedResponse { origin: String, status: u16 },
}

impl ServerArgs {
    /// Returns `None` without `--server`. Otherwise prints the server's origin to stderr.
    pub fn connect(&self) -> CommandResult<Option<ApiClient>> {
        let Some(server) = get_non_blank(&self.server) else {
            return Ok(None);
        };
        let server_url = http_client::parse_endpoint_url(server)
            .map_err(|error| UsageError(format!("--server {error}")))?;
        let api_key = get_non_blank(&self.api_key)
            .ok_or_else(|| UsageError("--server needs --api-key".into()))?;
        let authorization = (format!("Bearer {api_key}").parse())
            .map_err(|_| UsageError("--api-key has a control character".into()))?;
        let team = (get_non_blank(&self.team).map(str::parse).transpose())
            .map_err(|_| UsageError("--team has a control character".into()))?;
        let agent_config = self
            .trust
            .build_agent_config(REQUEST_TIMEOUT)?
            .timeout_connect(Some(CONNECT_TIMEOUT));
        let client = ApiClient {
            agent: agent_config.build().into(),
            server_url,
            authorization,
            team,
        };
        print_to_stderr(format_args!("server: {}", client.format_origin()));
        Ok(Some(client))
    }
}

impl ApiClient {
    /// Starts a request for the path `/api/v1/` plus `segments`, each of which is percent-encoded.
    pub fn build_call(&self, method: Method, segments: &[&str]) -> ApiCall<'_> {
        let mut url = self.server_url.clone();
        (url.path_segments_mut().expect("an HTTP URL has a path"))
            .pop_if_empty()
            .extend(["api", "v1"])
            .extend(segments);
        let mut request = http::Request::builder()
            .method(method)
            .header("Authorization", &self.authorization);
        if let Some(team) = &self.team {
            request = request.header(TEAM_HEADER, team);
        }
        ApiCall {
            client: self,
            url,
            request,
        }
    }

    fn format_origin(&self) -> String {
        self.server_url.origin().ascii_serialization()
    }

    fn build_transport_error(&self, error: ureq::Error) -> ApiError {
        ApiError::Transport {
            origin: self.format_origin(),
            error,
        }
    }

    fn build_unexpected_response_error(&self, status: u16) -> ApiError {
        ApiError::UnexpectedResponse {
            origin: self.format_origin(),
            status,
        }
    }
}

impl<'a> ApiCall<'a> {
    /// Adds a query parameter, unless `value` is `None`.
    pub fn with_param(mut self, name: &str, value: Option<impl ToString>) -> Self {
        if let Some(value) = value {
            self.url
                .query_pairs_mut()
                .append_pair(name, &value.to_string());
        }
        self
    }

    /// Adds a query parameter whose values have the same names in the API and on the command line.
    pub fn with_enum_param(self, name: &str, value: Option<impl clap::ValueEnum>) -> Self {
        let value = value.and_then(|value| value.to_possible_value());
        self.with_param(name, value.as_ref().map(|value| value.get_name()))
    }

    /// Adds a header, unless `value` is `None`.
    pub fn with_header(mut self, name: &str, value: Option<impl ToString>) -> Self {
        if let Some(value) = value {
            self.request = self.request.header(name, value.to_string());
        }
        self
    }

    /// Sends the request without a body.
    pub fn send(self) -> Result<ApiResponse<'a>, ApiError> {
        self.send_body(())
    }

    pub fn send_json(self, body: &serde_json::Value) -> Result<ApiResponse<'a>, ApiError> {
        self.with_header("Content-Type", Some("application/json"))
            .send_body(body.to_string())
    }

    pub fn send_file(self, file: &[u8]) -> Result<ApiResponse<'a>, ApiError> {
        self.send_content(file, Some("text/plain"))
    }

    pub fn send_content(
        self,
        file: &[u8],
        content_type: Option<&str>,
    ) -> Result<ApiResponse<'a>, ApiError> {
        self.with_header("Content-Type", content_type)
            .with_header(
                "Expect",
                (file.len() > MAX_IMMEDIATE_BODY_BYTES).then_some("100-continue"),
            )
            .send_body(file)
    }

    /// Returns an error for any status other than 2xx.
    fn send_body(self, body: impl AsSendBody) -> Result<ApiResponse<'a>, ApiError> {
        #[derive(Deserialize)]
        struct Problem {
            detail: String,
            field: Option<String>,
        }
        let Self {
            client,
            url,
            request,
        } = self;
        let response = (request
            .uri(url.as_str())
            .body(body)
            .map_err(ureq::Error::from))
        .and_then(|request| client.agent.run(request))
        .map_err(|error| client.build_transport_error(error))?;
        let (status, mut body) = (response.status(), response.into_body());
        if status.is_success() {
            return Ok(ApiResponse {
                client,
                status: status.as_u16(),
                body,
            });
        }
        let (status, body) = (status.as_u16(), body.read_to_vec().unwrap_or_default());
        Err(match serde_json::from_slice(&body) {
            Ok(Problem { detail, field }) => ApiError::Problem {
                status,
                detail,
                field,
                body,
            },
            Err(_) => client.build_unexpected_response_error(status),
        })
    }
}

/// A successful response whose body has not been read.
pub struct ApiResponse<'a> {
    client: &'a ApiClient,
    pub status: u16,
    pub body: Body,
}

impl ApiResponse<'_> {
    /// Streams the body to `writer`, and passes each chunk to `on_chunk`. A truncated body is an
    /// `ApiError`, and a failed write is an `io::Error`.
    pub fn copy_body(self, writer: &mut dyn Write, on_chunk: impl Fn(&[u8])) -> CommandResult {
        let mut reader = BufReader::new(self.body.into_reader());
        loop {
            let chunk = (reader.fill_buf())
                .map_err(|error| self.client.build_transport_error(error.into()))?;
            if chunk.is_empty() {
                return Ok(writer.flush()?);
            }
            writer.write_all(chunk)?;
            on_chunk(chunk);
            let byte_count = chunk.len();
            reader.consume(byte_count);
        }
    }

    pub fn read_json<T: DeserializeOwned>(self) -> Result<T, ApiError> {
        let bytes = self.body.into_with_config().read_to_vec();
        serde_json::from_slice(&bytes.map_err(|error| self.client.build_transport_error(error))?)
            .map_err(|_| self.client.build_unexpected_response_error(self.status))
    }
}
