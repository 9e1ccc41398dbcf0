# From the root of the repository: docker build --file deploy/Dockerfile --tag geminga:0.1.0 .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN archive=$(deploy/release) && mkdir /out && tar --extract --strip-components=1 --directory /out --file "$archive"

FROM debian:bookworm-slim
# For object stores and token issuers.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out /usr/local
RUN groupadd --gid 10001 geminga \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/geminga --shell /usr/sbin/nologin geminga \
    && install --directory --owner geminga --group geminga /var/lib/geminga
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/geminga
VOLUME /var/lib/geminga
# A published port does not reach the container's loopback.
ENV GEMINGA_BIND=0.0.0.0
EXPOSE 6650 8080
ENTRYPOINT ["geminga"]
CMD ["standalone"]
