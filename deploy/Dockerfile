# One image for every role. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t retinue:0.1.0 .
#
# The runtime image needs libgcc, and a glibc no older than the builder's.
ARG BUILDER_IMAGE=rust:1.100-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM ${BUILDER_IMAGE} AS builder
WORKDIR /src
COPY . .
RUN cargo build --profile dist --locked --package retinue-cli --bin retinue \
    && mkdir /empty

FROM ${RUNTIME_IMAGE}
LABEL org.opencontainers.image.title="Retinue" \
      org.opencontainers.image.description="Runs teams of LLM agents durably" \
      org.opencontainers.image.licenses="Apache-2.0"
# Distroless has its own certificate authorities, but a slim Debian has none.
COPY --from=builder /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=builder /src/LICENSE /usr/share/doc/retinue/
# Writable, for SQLite. A volume that is mounted here inherits the owner.
COPY --from=builder --chown=65532:65532 /empty /var/lib/retinue
COPY --from=builder /src/target/dist/retinue /usr/local/bin/
WORKDIR /var/lib/retinue
# Numeric, so that Kubernetes can tell that it is not root.
USER 65532:65532
# Retinue refuses this address unless the configuration asks callers for credentials.
ENV RETINUE_LISTEN=0.0.0.0:7700
EXPOSE 7700
ENTRYPOINT ["retinue"]
CMD ["serve"]
