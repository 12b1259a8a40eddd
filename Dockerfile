# The sidecar image: one binary on a base with glibc, the public root certificates and no shell.
# See docs/deployment.md.

# The build image needs cargo, a C compiler and strip, and a glibc that is no newer than RUN_IMAGE's.
ARG BUILD_IMAGE=rust:1.100-bookworm
ARG RUN_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM ${BUILD_IMAGE} AS build
ARG PROFILE=release
ARG CARGO_FLAGS=""
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --locked --profile "$PROFILE" $CARGO_FLAGS \
    && if [ "$PROFILE" = dev ]; then profile_directory=debug; else profile_directory=$PROFILE; fi \
    && mkdir -p /out/home/public \
    && strip -o /out/sentinel "${CARGO_TARGET_DIR:-target}/$profile_directory/sentinel"

FROM ${RUN_IMAGE}
COPY --from=build /out/sentinel /usr/local/bin/sentinel
# A new volume takes its owner from the directory that it is mounted on.
COPY --from=build --chown=65532:65532 /out/home /var/lib/sentinel
USER 65532:65532
# On this address the proxy starts only with an agent's token or SENTINEL_ALLOW_CLIENTS.
ENV SENTINEL_HOME=/var/lib/sentinel SENTINEL_LISTEN=0.0.0.0:8402 SENTINEL_ADMIN=127.0.0.1:4317
EXPOSE 8402
HEALTHCHECK --interval=10s --timeout=5s --start-period=15s CMD ["sentinel", "health"]
ENTRYPOINT ["sentinel"]
CMD ["proxy"]
