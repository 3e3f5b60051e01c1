//! The npm package `oidc-provider`. It accepts any password.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{HttpClient, NodeBuilder, Process, ReservedPort, Sandbox, find_program};

pub struct OidcProvider {
    process: Process,
    sandbox: Sandbox,
    port: ReservedPort,
    redirect_url: String,
}

impl OidcProvider {
    /// Registers a client whose dashboard is at `origin`.
    pub fn start(origin: &str) -> Self {
        let (sandbox, port) = (Sandbox::default(), ReservedPort::reserve());
        let redirect_url = format!("{origin}/admin/sign-in/callback");
        let provider = Self {
            process: spawn_provider(&sandbox, &port, &redirect_url),
            sandbox,
            port,
            redirect_url,
        };
        provider.set_groups(&json!({
            "ann": ["marketing", "sales-readers", "everyone"],
            "bob": ["sales"],
            "eve": ["everyone"],
            "root": ["operators"],
        }));
        provider
    }

    pub fn set_groups(&self, groups_by_user: &Value) {
        self.sandbox
            .write_file("users.json", &groups_by_user.to_string());
    }

    pub fn stop(&mut self) {
        self.process.kill();
    }

    /// Starts the stopped provider with a new signing key.
    pub fn restart(&mut self) {
        self.process = spawn_provider(&self.sandbox, &self.port, &self.redirect_url);
    }

    pub fn configure_node(&self, builder: NodeBuilder) -> NodeBuilder {
        builder
            .args(["--oidc-issuer", &self.get_issuer()])
            .args([
                "--oidc-client-id",
                "carom",
                "--oidc-admin-group",
                "operators",
            ])
            .env("CAROM_OIDC_CLIENT_SECRET", "client-secret")
    }

    /// Submits the provider's forms as `user`. Returns the path and query of its final redirect.
    pub fn authorize_user(&self, authorization_url: &str, user: &str) -> String {
        let client = HttpClient::new(self.port.address())
            .with_header("Content-Type", "application/x-www-form-urlencoded");
        let mut forms = [
            format!("prompt=login&login={user}&password=any"),
            "prompt=consent".into(),
        ]
        .into_iter();
        let (mut url, mut cookies) = (authorization_url.to_owned(), BTreeMap::new());
        while !url.starts_with(&self.redirect_url) {
            let path = url.trim_start_matches(&self.get_issuer());
            let form = path
                .starts_with("/interaction/")
                .then(|| forms.next().unwrap());
            let method = if form.is_some() { "POST" } else { "GET" };
            let cookie_header = Vec::from_iter(cookies.values().cloned()).join("; ");
            let response = (client.with_header("Cookie", &cookie_header))
                .send_request(method, path, form.as_ref().map(String::as_bytes))
                .unwrap()
                .expect_status(303);
            for header in response.headers.get_all("set-cookie") {
                let pair = header.to_str().unwrap().split(';').next().unwrap();
                cookies.insert(pair.split('=').next().unwrap().to_owned(), pair.to_owned());
            }
            url = response.location().unwrap().into();
        }
        url[url.find("/admin").unwrap()..].into()
    }

    fn get_issuer(&self) -> String {
        format!("http://{}", self.port.address())
    }
}

fn spawn_provider(sandbox: &Sandbox, port: &ReservedPort, redirect_url: &str) -> Process {
    let root = env!("CARGO_MANIFEST_DIR");
    let package_directory = format!("{root}/target/oidc-provider");
    assert!(
        std::fs::exists(&package_directory).unwrap(),
        "oidc-provider is missing: use tests/run"
    );
    let mut command = Command::new(find_program("node", "Node.js 26"));
    command
        .current_dir(package_directory)
        .arg(format!(
            "{root}/tests/integration/dashboard/oidc_provider.mjs"
        ))
        .args([&port.number().to_string(), redirect_url])
        .arg(sandbox.path("users.json"));
    let mut process = sandbox.spawn(&mut command);
    process.wait_until("oidc-provider listens", || {
        TcpStream::connect(port.address()).is_ok()
    });
    process
}
