# From the repository's root: docker build -f deploy/Dockerfile -t kvatlas .
# The base has glibc, which loading a CUDA driver needs, and the CA certificates for the model hub.
ARG BASE=gcr.io/distroless/cc-debian12:nonroot

FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package kvatlas

FROM ${BASE}
COPY --from=build /source/target/release/kvatlas /usr/local/bin/kvatlas
COPY LICENSE /usr/share/doc/kvatlas/LICENSE
USER 65532:65532
ENV KVATLAS_LOG_FORMAT=json
EXPOSE 8000 8080 9002
ENTRYPOINT ["/usr/local/bin/kvatlas"]
CMD ["serve"]
