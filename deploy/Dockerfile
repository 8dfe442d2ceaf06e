# From the root of a checkout: docker build -f deploy/Dockerfile -t cordon .
FROM node:26-trixie AS build
WORKDIR /cordon
COPY package.json package-lock.json .npmrc ./
RUN npm ci --ignore-scripts
COPY . .
RUN node scripts/build.js && npm prune --omit=dev --ignore-scripts

FROM node:26-trixie-slim
# Jobs run this image's programs, not the agent's. Add the packages that your jobs need.
RUN apt-get update \
  && apt-get install -y --no-install-recommends bubblewrap ca-certificates git libseccomp2 python3 tini \
  && rm -rf /var/lib/apt/lists/*
WORKDIR /usr/local/lib/node_modules/cordon
COPY --from=build /cordon/package.json ./
COPY --from=build /cordon/node_modules node_modules
COPY --from=build /cordon/sandbox-profiles sandbox-profiles
COPY --from=build /cordon/dist dist
RUN ln -s "$PWD/dist/bin/cordon.cjs" /usr/local/bin/cordon \
  && install -d -o 1000 -g 1000 /run/cordon /var/lib/cordon /workspace

# The daemon refuses a directory that others can write, such as a volume's root, so these are subdirectories.
ENV CORDON_SOCKET=/run/cordon/daemon/cordon.sock \
  CORDON_STATE_DIR=/var/lib/cordon/state \
  CORDON_CONFIG=/etc/cordon/config.yaml
USER 1000:1000
WORKDIR /workspace
HEALTHCHECK CMD ["cordon", "health"]
# Node does not reap the orphans that are reparented to PID 1.
ENTRYPOINT ["tini", "--", "cordon"]
CMD ["serve"]
