# From the project's root: docker buildx bake -f docker/docker-bake.hcl [a3-openeuler]
# Each variable is read from the environment.

variable "RELEASE" { default = "0.35.0rc1" }
variable "REPOSITORY" { default = "quay.io/ascend/vllm-ascend" }
variable "MIRROR" { default = "" }
variable "WHEELHOUSE" { default = "" }

target "default" {
  name = "${chip.name}-${system.name}"
  matrix = {
    chip = [
      { name = "a2", suffix = "", soc = "ascend910b1" },
      { name = "a3", suffix = "-a3", soc = "ascend910_9391" },
    ]
    system = [
      { name = "ubuntu", suffix = "" },
      { name = "openeuler", suffix = "-openeuler" },
    ]
  }
  dockerfile = "docker/Dockerfile"
  tags       = ["lmcache-ascend:v${RELEASE}${chip.suffix}${system.suffix}"]
  args = {
    REPOSITORY  = REPOSITORY
    RELEASE     = RELEASE
    FLAVOUR     = "${chip.suffix}${system.suffix}"
    SOC_VERSION = chip.soc
    MIRROR      = MIRROR
    WHEELHOUSE  = WHEELHOUSE
  }
}
