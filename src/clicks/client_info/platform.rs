//! Detects the browser, device type and operating system from a user agent.

use memchr::memmem::find;

use crate::model::{Device, System};

/// The first match wins: Android user agents also contain "Linux", and iPhone ones "Mac OS X".
const SYSTEMS: [(&str, System); 12] = [
    ("Windows", System::Windows),
    ("Android", System::Android),
    ("iPhone", System::Ios),
    ("iPad", System::Ios),
    ("iPod", System::Ios),
    ("iOS", System::Ios),
    ("CrOS", System::Chromeos),
    ("Macintosh", System::Macos),
    ("Mac OS X", System::Macos),
    ("Tizen", System::Other),
    ("Web0S", System::Other),
    ("Linux", System::Linux),
];

/// The first match wins: an in-app web view also names its browser, most browsers also send
/// "Chrome", and Chrome sends "Safari".
const BROWSERS: [(&str, &[&str]); 23] = [
    ("Instagram", &["Instagram"]),
    ("Facebook", &["FBAN/", "FBAV/", "FB_IAB"]),
    ("TikTok", &["musical_ly", "TikTok", "BytedanceWebview"]),
    ("Snapchat", &["Snapchat"]),
    ("LinkedIn", &["LinkedInApp"]),
    ("WeChat", &["MicroMessenger"]),
    ("LINE", &[" Line/"]),
    ("Google app", &[" GSA/"]),
    ("Edge", &["Edg/", "Edge/", "EdgA/", "EdgiOS/"]),
    ("Opera", &["OPR/", "Opera", "OPT/", "OPX/", "OPiOS/"]),
    ("Samsung Internet", &["SamsungBrowser"]),
    ("Yandex", &["YaBrowser"]),
    ("Vivaldi", &["Vivaldi"]),
    ("Brave", &["Brave"]),
    ("DuckDuckGo", &["DuckDuckGo", "Ddg/"]),
    ("UC Browser", &["UCBrowser", "UCWEB"]),
    ("Huawei Browser", &["HuaweiBrowser"]),
    ("Mi Browser", &["MiuiBrowser"]),
    ("Firefox", &["Firefox/", "FxiOS/"]),
    ("Android WebView", &["; wv)"]),
    ("Chrome", &["Chrome/", "CriOS/", "Chromium/"]),
    ("Internet Explorer", &["MSIE ", "Trident/"]),
    ("Safari", &["Safari/"]),
];

/// An index into a fixed list, so that forged user agents cannot add names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Browser(pub(crate) u8);

impl Browser {
    pub(super) fn from_user_agent(agent: &[u8]) -> Self {
        let contains_token = |token: &&str| find(agent, token.as_bytes()).is_some();
        let index = BROWSERS
            .iter()
            .position(|(_, tokens)| tokens.iter().any(contains_token));
        Self(index.unwrap_or(BROWSERS.len()) as u8)
    }

    pub fn name(self) -> Option<&'static str> {
        BROWSERS.get(usize::from(self.0)).map(|&(name, _)| name)
    }
}

impl super::UserAgentInfo {
    pub fn system_name(self) -> Option<&'static str> {
        match self.system {
            System::Android => Some("Android"),
            System::Ios => Some("iOS"),
            System::Windows => Some("Windows"),
            System::Macos => Some("macOS"),
            System::Linux => Some("Linux"),
            System::Chromeos => Some("ChromeOS"),
            System::Other => None,
        }
    }

    pub fn device_name(self) -> Option<&'static str> {
        match self.device {
            Device::Desktop => Some("Desktop"),
            Device::Mobile => Some("Mobile"),
            Device::Tablet => Some("Tablet"),
            Device::Other => None,
        }
    }
}

pub(super) fn detect_platform(agent: &[u8]) -> (Device, System) {
    let contains_token = |token: &str| find(agent, token.as_bytes()).is_some();
    let system = SYSTEMS
        .iter()
        .find(|(token, _)| contains_token(token))
        .map_or(System::Other, |&(_, system)| system);
    let device = match system {
        _ if ["TV", "Xbox", "PlayStation", "Nintendo"]
            .into_iter()
            .any(contains_token) =>
        {
            Device::Other
        }
        _ if contains_token("iPad") || contains_token("Tablet;") => Device::Tablet,
        _ if contains_token("Mobi") || contains_token("Phone") => Device::Mobile,
        // A browser on an Android phone says that it is mobile. An app says neither.
        System::Android if contains_token("Mozilla") => Device::Tablet,
        System::Android | System::Ios => Device::Mobile,
        System::Windows | System::Macos | System::Linux | System::Chromeos => Device::Desktop,
        System::Other => Device::Other,
    };
    (device, system)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn most_specific_token_determines_browser() {
        for (agent, expected) in [
            ("Chrome/151.0 Safari/537.36 Edg/151.0", Some("Edge")),
            ("Chrome/151.0 Safari/537.36", Some("Chrome")),
            ("FxiOS/150.0 Mobile/15E148 Safari/605.1.15", Some("Firefox")),
            ("Version/19.0 Safari/605.1.15", Some("Safari")),
            (
                "(Android 16; wv) Chrome/151.0 Instagram 410",
                Some("Instagram"),
            ),
            ("Lynx/2.9", None),
        ] {
            assert_eq!(
                Browser::from_user_agent(agent.as_bytes()).name(),
                expected,
                "{agent}"
            );
        }
    }

    #[test]
    fn platform_is_detected_for_common_user_agents() {
        for (agent, device, system) in [
            (
                "Mozilla/5.0 (iPhone; CPU iPhone OS 19_0 like Mac OS X) Mobile/15E148",
                Device::Mobile,
                System::Ios,
            ),
            (
                "Mozilla/5.0 (iPad; CPU OS 19_0 like Mac OS X) Mobile/15E148",
                Device::Tablet,
                System::Ios,
            ),
            (
                "Mozilla/5.0 (Linux; Android 10; K) Chrome/151.0 Mobile Safari/537.36",
                Device::Mobile,
                System::Android,
            ),
            (
                "Mozilla/5.0 (Linux; Android 10; K) Chrome/151.0 Safari/537.36",
                Device::Tablet,
                System::Android,
            ),
            (
                "Mozilla/5.0 (Macintosh; Intel Mac OS X 10_15_7) Safari/605.1.15",
                Device::Desktop,
                System::Macos,
            ),
            (
                "Mozilla/5.0 (X11; CrOS x86_64 14541.0.0) Chrome/151.0",
                Device::Desktop,
                System::Chromeos,
            ),
            (
                "Mozilla/5.0 (Windows NT 10.0; Win64; x64; Xbox) Edge/44",
                Device::Other,
                System::Windows,
            ),
            ("curl/8.0", Device::Other, System::Other),
        ] {
            assert_eq!(
                detect_platform(agent.as_bytes()),
                (device, system),
                "{agent}"
            );
        }
    }
}
