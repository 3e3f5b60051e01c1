//! Writes each peer server's configuration and builds the command that runs it.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::certificate::Certificate;
use super::machine::{User, build_pinned_command, find_program, require_file};
use crate::generator::Protocol;
use crate::links::{self, LinkSet};
use crate::patterns::PatternList;

const LUA_MODULES: [&str; 2] = [
    "/usr/lib/nginx/modules/ndk_http_module.so",
    "/usr/lib/nginx/modules/ngx_http_lua_module.so",
];

pub fn require_lua() -> Result<()> {
    LUA_MODULES
        .iter()
        .try_for_each(|module| require_file(module, "libnginx-mod-http-lua"))?;
    require_file("/usr/share/lua/5.1/nginx/redis.lua", "lua-nginx-redis")
}

/// The directory, cores and listen address of a server.
pub struct LaunchContext<'a> {
    pub directory: &'a Path,
    pub cores: &'a str,
    pub address: SocketAddr,
}

impl LaunchContext<'_> {
    pub fn build_baseline_command(&self, protocol: Protocol) -> Result<Command> {
        let mut command = build_pinned_command(self.cores, None, std::env::current_exe()?);
        command.args(["floor", "--listen", &self.address.to_string()]);
        command.args((protocol == Protocol::Http2).then_some("--http2"));
        Ok(command)
    }

    pub fn configure_nginx_with_map(&self, links: &LinkSet, protocol: Protocol) -> Result<Command> {
        self.write_map(links, ";")?;
        self.configure_nginx_map_site(links.codes.len(), protocol, "")
    }

    pub fn configure_nginx_with_tls(
        &self,
        links: &LinkSet,
        tls_address: SocketAddr,
        certificate: &Certificate,
    ) -> Result<Command> {
        self.write_map(links, ";")?;
        let tls_config = include_str!("../../config/nginx-tls.conf")
            .replace("@TLS_ADDRESS@", &tls_address.to_string())
            .replace(
                "@CERTIFICATE@",
                &certificate.certificate_path.to_string_lossy(),
            )
            .replace("@KEY@", &certificate.key_path.to_string_lossy());
        self.configure_nginx_map_site(links.codes.len(), Protocol::Http1, &tls_config)
    }

    pub fn configure_nginx_with_regex_map(&self, patterns: &PatternList) -> Result<Command> {
        fs::write(self.directory.join("links"), patterns.format_nginx_map())?;
        self.configure_nginx_map_site(0, Protocol::Http1, "")
    }

    pub fn configure_nginx_with_locations(&self, patterns: &PatternList) -> Result<Command> {
        fs::write(
            self.directory.join("locations"),
            patterns.format_nginx_locations(),
        )?;
        self.configure_nginx("", include_str!("../../config/nginx-locations.conf"))
    }

    fn configure_nginx_map_site(
        &self,
        exact_entry_count: usize,
        protocol: Protocol,
        tls_config: &str,
    ) -> Result<Command> {
        let hash_size = (2 * exact_entry_count).max(2048).to_string();
        let listen_options = match protocol {
            Protocol::Http1 => "",
            Protocol::Http2 => "http2",
        };
        let site_config = include_str!("../../config/nginx-map.conf")
            .replace("@HASH_SIZE@", &hash_size)
            .replace("@LISTEN_OPTIONS@", listen_options)
            .replace("@TLS@", tls_config);
        self.configure_nginx("", &site_config)
    }

    pub fn configure_nginx_with_redis(&self, redis_socket: &Path) -> Result<Command> {
        fs::write(
            self.directory.join("redirect.lua"),
            include_str!("../../config/redirect.lua"),
        )?;
        let modules = LUA_MODULES
            .map(|module| format!("load_module {module};\n"))
            .concat();
        let site_config = include_str!("../../config/nginx-redis.conf");
        self.configure_nginx(
            &modules,
            &site_config.replace("@REDIS_SOCKET@", &redis_socket.to_string_lossy()),
        )
    }

    pub fn configure_haproxy(&self, links: &LinkSet) -> Result<Command> {
        self.write_map(links, "")?;
        let config = include_str!("../../config/haproxy.cfg")
            .replace("@DIR@", &self.directory.to_string_lossy());
        self.configure_program("haproxy", None, "-f", &config)
    }

    pub fn configure_balancer(&self, backend: SocketAddr, protocol: Protocol) -> Result<Command> {
        let protocol = match protocol {
            Protocol::Http1 => "h1",
            Protocol::Http2 => "h2",
        };
        let config = include_str!("../../config/balancer.cfg")
            .replace("@BACKEND@", &backend.to_string())
            .replace("@PROTOCOL@", protocol);
        self.configure_program("haproxy", None, "-f", &config)
    }

    /// Serves only the first of `links`.
    pub fn configure_h2o(&self, links: &LinkSet) -> Result<Command> {
        let config = include_str!("../../config/h2o.conf")
            .replace("@IP@", &self.address.ip().to_string())
            .replace("@PORT@", &self.address.port().to_string())
            .replace("@CODE@", &links.codes[0].to_string())
            .replace("@URL@", &links::build_url(0));
        self.configure_program("h2o", User::find_unprivileged()?, "-c", &config)
    }

    fn configure_nginx(&self, modules: &str, site_config: &str) -> Result<Command> {
        let config = include_str!("../../config/nginx.conf")
            .replace("@MODULES@", modules)
            .replace("@SITE@", site_config);
        let mut command = self.configure_program("nginx", None, "-c", &config)?;
        command.arg("-p").arg(self.directory);
        Ok(command)
    }

    fn configure_program(
        &self,
        name: &str,
        user: Option<User>,
        flag: &str,
        config: &str,
    ) -> Result<Command> {
        let path = self.directory.join(format!("{name}.conf"));
        fs::write(
            &path,
            config.replace("@ADDRESS@", &self.address.to_string()),
        )?;
        let mut command = build_pinned_command(self.cores, user.as_ref(), find_program(name)?);
        command.arg(flag).arg(path);
        Ok(command)
    }

    fn write_map(&self, links: &LinkSet, line_end: &str) -> Result<()> {
        let mut file = BufWriter::new(File::create(self.directory.join("links"))?);
        for (code, url) in links.iter_code_urls() {
            writeln!(file, "/{code} {url}{line_end}")?;
        }
        Ok(file.flush()?)
    }
}
