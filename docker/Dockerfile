# One recipe for A2 and A3, on Ubuntu and openEuler. docker-bake.hcl names the four.
ARG REPOSITORY=quay.io/ascend/vllm-ascend
ARG RELEASE=0.35.0rc1
# Empty for A2 on Ubuntu, or one of -openeuler, -a3 and -a3-openeuler.
ARG FLAVOUR=""
FROM ${REPOSITORY}:v${RELEASE}${FLAVOUR}

ARG SOC_VERSION
# A package mirror; or, with no network, the name of a wheelhouse in the build's context.
ARG MIRROR=""
ARG WHEELHOUSE=""

# The sources stay, for `pytest --npu`.
COPY . /opt/lmcache-ascend
SHELL ["/bin/bash", "-o", "pipefail", "-c"]

# RUN skips the base's entry point, which is what sets up CANN. On openEuler, CANN's compiler does
# not find the C++ headers by itself.
# hadolint ignore=SC1091
RUN source /usr/local/Ascend/ascend-toolkit/set_env.sh && \
    headers="/usr/include/c++/12/$(uname -m)-openEuler-linux" && \
    if [[ -d ${headers} ]]; then \
        export CPLUS_INCLUDE_PATH="${CPLUS_INCLUDE_PATH:+${CPLUS_INCLUDE_PATH}:}${headers%/*}:${headers}"; \
    fi && \
    WHEELHOUSE="${WHEELHOUSE:+/opt/lmcache-ascend/${WHEELHOUSE}}" \
        /opt/lmcache-ascend/scripts/install ${MIRROR:+--index-url "${MIRROR}"}
