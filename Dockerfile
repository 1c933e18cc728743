# The same programs, at the same paths, as in the images that `cargo xtask package` makes.
# The default target has no shell. `--target shell` adds bash.

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends bash-static
WORKDIR /source
COPY . .
RUN cargo rustc --release --locked --package kubemoor --bin kubemoor -- -Ctarget-feature=+crt-static \
    && install -D target/release/kubemoor /image/usr/local/bin/kubemoor \
    && install -D -m 644 LICENSE /image/usr/share/doc/kubemoor/copyright \
    && cp --parents /etc/ssl/certs/ca-certificates.crt /usr/share/doc/libc6/copyright /image \
    && echo 'hosts: files dns' >/image/etc/nsswitch.conf
WORKDIR /image
RUN ln -s /usr/local/bin/kubemoor usr/local/bin/kubemoor-entrypoint \
    && for folder in ./ ./bin/ ./ko-app/ ./usr/bin/ ./usr/local/bin/; do \
        mkdir -p "$folder" && for name in \
            cloud-controller-manager \
            aws-cloud-controller-manager \
            azure-cloud-controller-manager \
            gcp-cloud-controller-manager \
            cloud-node-manager \
            azure-cloud-node-manager \
            health-probe-proxy \
            go-runner; \
        do ln -s /usr/local/bin/kubemoor "$folder$name"; done; \
    done
WORKDIR /shell
# OpenShift mounts the cluster's trusted CAs over the folder of the last file.
RUN install -D /bin/bash-static bin/bash \
    && cp --parents /usr/share/doc/bash-static/copyright . \
    && mkdir -p usr/bin etc/ssl/certs \
    && for link in bin/sh usr/bin/bash usr/bin/sh; do ln -s /bin/bash "$link"; done \
    && roots=etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem \
    && install -D -m 644 /etc/ssl/certs/ca-certificates.crt "$roots" \
    && ln -s "/$roots" etc/ssl/certs/ca-certificates.crt

FROM scratch AS base
COPY --from=build /image /
ENV PATH=/usr/local/bin:/usr/bin:/bin
ENTRYPOINT ["kubemoor-entrypoint"]

FROM base AS shell
COPY --from=build /shell /

FROM base AS plain
