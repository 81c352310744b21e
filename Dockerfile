# tests/image.sh runs each RUN line as it stands, so keep their paths relative.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# For `capstan --version`.
ARG CAPSTAN_COMMIT
RUN cargo build --locked --release --package capstan-manager --no-default-features
# The program, the libraries that it loads, and the public CAs for workload clusters whose kubeconfig names none.
RUN mkdir root && cp target/release/capstan root \
    && cp --parents --dereference $(ldd root/capstan | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt root

FROM scratch
COPY --from=build /src/root /
USER 65532:65532
ENTRYPOINT ["/capstan"]
CMD ["run"]
