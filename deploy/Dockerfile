# From the root of a clone: docker build -f deploy/Dockerfile -t qiln .
FROM python:3.12-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY native native
COPY src src
RUN python -m venv /opt/qiln && /opt/qiln/bin/pip install --no-cache-dir '.[serve,audio]'

FROM python:3.12-slim-bookworm
COPY --from=build /opt/qiln /opt/qiln
RUN useradd --system --home-dir /data --create-home qiln
ENV PATH=/opt/qiln/bin:$PATH QILN_HOME=/data/qiln HF_HOME=/data/huggingface
USER qiln
VOLUME /data
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["qiln"]
CMD ["serve", "--host", "0.0.0.0"]
