# From the repository root: docker build --file deploy/Dockerfile --tag chipnode .
# No step is architecture-specific, so --platform linux/amd64,linux/arm64 builds both.

FROM python:3.14-slim-trixie AS python

FROM python AS build
COPY . /source
RUN python3 -m venv --without-pip /opt/chipnode \
    && python3 -m pip --python /opt/chipnode/bin/python install --no-cache-dir --only-binary :all: \
        --constraint /source/constraints.txt "/source[mqtt]"

FROM python
COPY --from=build /opt/chipnode /opt/chipnode
# A new volume inherits the owner of its mount point.
RUN useradd --uid 10001 --user-group --home-dir /nonexistent --shell /usr/sbin/nologin chipnode \
    && install -d -m 700 -o chipnode -g chipnode /keys /client-keys /recordings /state
# onnxruntime sends telemetry by default.
ENV PATH=/opt/chipnode/bin:/usr/bin no_proxy=127.0.0.1 ORT_DISABLE_TELEMETRY=1
USER 10001:10001
EXPOSE 5555 5556 9555
# For a node that runs with --http 9555, or --http 0.0.0.0:9555.
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s \
    CMD ["python3", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:9555/healthz')"]
ENTRYPOINT ["chipnode"]
CMD ["--help"]
