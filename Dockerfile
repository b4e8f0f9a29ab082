# dlscratch with CuPy for CUDA 12. The gpu extra brings CUDA's libraries, and the driver comes
# from the host, through NVIDIA's container toolkit. docs/gpu.md has the commands.
FROM python:3.12-slim

COPY . /opt/dlscratch
RUN pip install --no-cache-dir "/opt/dlscratch[fast,gpu]"

WORKDIR /results
ENTRYPOINT ["dlscratch"]
CMD ["doctor"]
