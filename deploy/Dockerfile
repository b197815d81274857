# One image for every role. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t retinue:0.1.0 .
#   docker build -f deploy/Dockerfile -t retinue:0.1.0-shell --target shell .
#
# A runtime image needs libgcc, and a glibc no older than the builder's.
ARG BUILDER_IMAGE=rust:1.100-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12:nonroot
ARG SHELL_IMAGE=debian:bookworm-slim

FROM ${BUILDER_IMAGE} AS builder
WORKDIR /src
COPY . .
# /image has all that both targets add. Distroless has its own certificate authorities, but a slim Debian has none.
RUN cargo build --profile dist --locked --package retinue-cli --bin retinue \
    && install -D target/dist/retinue /image/usr/local/bin/retinue \
    && install -D -m 644 LICENSE /image/usr/share/doc/retinue/LICENSE \
    && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ca-certificates.crt \
    && mkdir /empty

# For orchestrators and workers whose tools are commands, skills' scripts or MCP servers.
FROM ${SHELL_IMAGE} AS shell
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap ca-certificates curl git jq npm pipx \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --home-dir /var/lib/retinue retinue
LABEL org.opencontainers.image.title="Retinue" \
      org.opencontainers.image.description="Runs teams of LLM agents durably" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=builder /image/ /
COPY --from=builder --chown=65532:65532 /empty /var/lib/retinue
WORKDIR /var/lib/retinue
USER 65532:65532
ENV RETINUE_LISTEN=0.0.0.0:7700
EXPOSE 7700
HEALTHCHECK --interval=5s --start-period=5m CMD ["retinue", "health"]
ENTRYPOINT ["retinue"]
CMD ["serve"]

FROM ${RUNTIME_IMAGE}
LABEL org.opencontainers.image.title="Retinue" \
      org.opencontainers.image.description="Runs teams of LLM agents durably" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=builder /image/ /
# Writable, for SQLite. A volume that is mounted here inherits the owner.
COPY --from=builder --chown=65532:65532 /empty /var/lib/retinue
WORKDIR /var/lib/retinue
# Numeric, so that Kubernetes can tell that it is not root.
USER 65532:65532
# Retinue refuses this address unless the configuration asks callers for credentials.
ENV RETINUE_LISTEN=0.0.0.0:7700
EXPOSE 7700
# A store listens only once it has migrated the database.
HEALTHCHECK --interval=5s --start-period=5m CMD ["retinue", "health"]
ENTRYPOINT ["retinue"]
CMD ["serve"]
