# From the repository's root: docker build --file deploy/Dockerfile --tag carom .

FROM rust:1.100-trixie AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin carom

FROM debian:trixie-slim
# The CA certificates are for TLS connections to stores, and curl is for the health check. Debian
# keeps only a package's newest version, so pinning one would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 --mode 0700 /data
COPY --from=build /src/target/release/carom /usr/local/bin/carom

USER 10001:10001
ENV CAROM_LISTEN=0.0.0.0:8080 CAROM_DATA_DIR=/data
# Applies until a node is started with CAROM_BASE_URL, which is then stored in the database.
ENV CAROM_DEFAULT_BASE_URL=http://localhost:8080
VOLUME /data
EXPOSE 8080
HEALTHCHECK --interval=5s --timeout=2s --start-period=30s \
    CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8080/readyz"]
ENTRYPOINT ["carom"]
CMD ["serve"]
