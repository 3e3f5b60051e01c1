//! Headless Chromium, driven through chromedriver's WebDriver protocol.
//!
//! The browser can reach only 127.0.0.1, so any link it follows must target a server started by the
//! test, such as a [`MockServer`](super::MockServer).

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::geteuid;
use serde_json::{Value, json};

use super::{HttpClient, Process, ReservedPort, Sandbox, find_program, wait_for_value, wait_until};

const CHROMIUM_FLAGS: [&str; 9] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];
/// The JSON key under which WebDriver returns an element's id.
const ELEMENT_ID_KEY: &str = "element-6066-11e4-a52e-4f735466cecf";

pub struct Browser {
    driver: HttpClient,
    session_path: String,
    _process: Process,
    _port: ReservedPort,
    _sandbox: Sandbox,
}

pub struct Element<'a> {
    browser: &'a Browser,
    id: String,
}

impl Browser {
    pub const TAB: char = '\u{e004}';
    pub const ENTER: char = '\u{e007}';
    pub const ESCAPE: char = '\u{e00c}';

    /// Starts a browser that accepts any certificate.
    pub fn start() -> Self {
        Self::start_session(Vec::new(), true)
    }

    /// Starts a browser that verifies certificates. `extra_flags` override the default flags.
    pub fn start_verifying(extra_flags: Vec<String>) -> Self {
        Self::start_session(extra_flags, false)
    }

    fn start_session(extra_flags: Vec<String>, accepts_any_certificate: bool) -> Self {
        let (sandbox, port) = (Sandbox::default(), ReservedPort::reserve());
        let mut command = Command::new(find_program("chromedriver", "chromium-driver"));
        command.arg(format!("--port={}", port.number()));
        let mut process = sandbox.spawn(command.env("TMPDIR", sandbox.root()));
        process.wait_until("chromedriver listens", || {
            TcpStream::connect(port.address()).is_ok()
        });

        let mut flags = CHROMIUM_FLAGS.map(String::from).to_vec();
        flags.push(format!(
            "--user-data-dir={}",
            sandbox.path("user").display()
        ));
        flags.extend(extra_flags);
        // Chromium's own sandbox refuses to start as root.
        flags.extend(geteuid().is_root().then(|| "--no-sandbox".into()));
        let capabilities = json!({ "capabilities": { "alwaysMatch": {
            "goog:chromeOptions": { "binary": find_program("chromium", "chromium"), "args": flags },
            "acceptInsecureCerts": accepts_any_certificate,
            "goog:loggingPrefs": { "browser": "SEVERE" },
        } } });
        let driver = HttpClient::new(port.address());
        let response = driver
            .post("/session", &capabilities)
            .expect_status(200)
            .json();
        Self {
            session_path: format!(
                "/session/{}",
                json_to_string(&response["value"]["sessionId"])
            ),
            driver,
            _process: process,
            _port: port,
            _sandbox: sandbox,
        }
    }

    /// Navigates to `path` on `server` and waits for the page to load.
    #[track_caller]
    pub fn open_page(&self, server: SocketAddr, path: &str) {
        self.open_url(&format!("http://{server}{path}"));
    }

    #[track_caller]
    pub fn open_url(&self, url: &str) {
        self.post("/url", json!({ "url": url }));
    }

    /// Returns the URL of the current page.
    pub fn current_url(&self) -> String {
        json_to_string(&self.get("/url"))
    }

    /// Returns the current page's cookie `name` with its attributes.
    pub fn get_cookie(&self, name: &str) -> Value {
        self.get(&format!("/cookie/{name}"))
    }

    /// Waits for the first element that a CSS selector matches.
    #[track_caller]
    pub fn find_element(&self, selector: &str) -> Element<'_> {
        wait_for_value(&format!("the page has {selector}"), || {
            self.find_elements(selector).into_iter().next()
        })
    }

    /// Returns the elements that currently match `selector`, without waiting.
    #[track_caller]
    pub fn find_elements(&self, selector: &str) -> Vec<Element<'_>> {
        let query = json!({ "using": "css selector", "value": selector });
        let to_element = |reference: &Value| Element {
            browser: self,
            id: json_to_string(&reference[ELEMENT_ID_KEY]),
        };
        let references = self.post("/elements", query);
        references
            .as_array()
            .unwrap()
            .iter()
            .map(to_element)
            .collect()
    }

    /// Returns the visible text of the page.
    pub fn page_text(&self) -> String {
        json_to_string(&self.run_script("return document.body?.innerText ?? ''"))
    }

    /// Waits, across navigations, until the page contains `expected_text`.
    #[track_caller]
    pub fn wait_for_text(&self, expected_text: &str) {
        wait_until(&format!("the page contains {expected_text:?}"), || {
            self.page_text().contains(expected_text)
        });
    }

    /// Sends each of `keys` in order to the focused element.
    pub fn press_keys(&self, keys: impl IntoIterator<Item = char>) {
        let to_key_actions =
            |key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        let actions: Vec<_> = keys.into_iter().flat_map(to_key_actions).collect();
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": actions });
        self.post("/actions", json!({ "actions": [keyboard] }));
    }

    /// Runs `script` as a JavaScript function body in the page and returns its result.
    #[track_caller]
    pub fn run_script(&self, script: &str) -> Value {
        self.post("/execute/sync", json!({ "script": script, "args": [] }))
    }

    /// Sets the viewport's `width` and `height` in CSS pixels.
    pub fn set_viewport(&self, width: u32, height: u32) {
        let metrics =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.send_emulation_command("setDeviceMetricsOverride", metrics);
    }

    pub fn set_dark_mode(&self, is_dark: bool) {
        let scheme = if is_dark { "dark" } else { "light" };
        let feature = json!({ "name": "prefers-color-scheme", "value": scheme });
        self.send_emulation_command("setEmulatedMedia", json!({ "features": [feature] }));
    }

    /// Saves the viewport as `target/tmp/screenshots/NAME.png`.
    pub fn save_screenshot(&self, name: &str) -> PathBuf {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("screenshots");
        fs::create_dir_all(&directory).unwrap();
        let file = directory.join(format!("{name}.png"));
        let image = BASE64_STANDARD.decode(json_to_string(&self.get("/screenshot")));
        fs::write(&file, image.unwrap()).unwrap();
        file
    }

    /// Returns the console errors since the last call. Chromium also logs one for each response
    /// with status 400 or above.
    pub fn take_console_errors(&self) -> Vec<String> {
        let entries = self.post("/se/log", json!({ "type": "browser" }));
        let entries = entries.as_array().unwrap().iter();
        entries
            .map(|entry| json_to_string(&entry["message"]))
            .collect()
    }

    fn send_emulation_command(&self, command: &str, parameters: Value) {
        let request = json!({ "cmd": format!("Emulation.{command}"), "params": parameters });
        self.post("/goog/cdp/execute", request);
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        let response = self.driver.get(&format!("{}{path}", self.session_path));
        response.expect_status(200).json()["value"].take()
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let response = self
            .driver
            .post(&format!("{}{path}", self.session_path), &body);
        response.expect_status(200).json()["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Deleting the session makes Chromium terminate its child processes, which killing the
        // driver would leave running.
        drop(self.driver.send_request("DELETE", &self.session_path, None));
    }
}

impl Element<'_> {
    #[track_caller]
    pub fn click(&self) {
        self.browser.post(&self.command_path("click"), json!({}));
    }

    /// Clears the field and types `keys` into it.
    #[track_caller]
    pub fn fill_text(&self, keys: &str) {
        self.browser.post(&self.command_path("clear"), json!({}));
        let keys = json!({ "text": keys });
        self.browser.post(&self.command_path("value"), keys);
    }

    #[track_caller]
    pub fn text(&self) -> String {
        json_to_string(&self.browser.get(&self.command_path("text")))
    }

    /// Returns the DOM property `name`, such as `value`, `href` or `checked`.
    #[track_caller]
    pub fn get_property(&self, name: &str) -> Value {
        self.browser
            .get(&self.command_path(&format!("property/{name}")))
    }

    fn command_path(&self, command: &str) -> String {
        format!("/element/{}/{command}", self.id)
    }
}

#[track_caller]
fn json_to_string(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}
