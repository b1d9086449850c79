# From the repository's root: docker build -f deploy/Dockerfile -t kvatlas .
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
# The final image has no PCRE2 to link to.
RUN PCRE2_SYS_STATIC=1 cargo build --release --locked --package kvatlas

# It has glibc, which loading a CUDA driver needs, and the CA certificates for the model hub.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /source/target/release/kvatlas /usr/local/bin/kvatlas
COPY LICENSE /usr/share/doc/kvatlas/LICENSE
USER 65532:65532
ENV KVATLAS_LOG_FORMAT=json
EXPOSE 8080 9002
ENTRYPOINT ["/usr/local/bin/kvatlas"]
CMD ["serve"]
