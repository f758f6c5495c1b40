# The Prefect worker, the Ray head and CPU Ray workers. Ray needs the same Python minor version and
# the same Ray on every node, so change this together with Dockerfile.gpu.
FROM python:3.14-slim-trixie

WORKDIR /app
COPY . .
RUN pip install --no-cache-dir -c constraints.txt '.[s3,gcs]' \
    && useradd --create-home --uid 1000 explora \
    && install -d -o explora /workspace /models /home/explora/.prefect
USER explora
# Without this file, Ray queries cloud metadata addresses when it starts.
RUN echo '{}' > ~/ray_bootstrap_config.yaml
ENV HF_HOME=/models
