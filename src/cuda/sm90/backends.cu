#include "cuda/sm90/hopper.h"

namespace moesaic {

std::span<const Backend* const> cuda_backends() {
  using cuda::sm90::Hopper, cuda::sm90::TileSize;
  static const Hopper hopper("hopper");
  static const cuda::Portable portable;
  static const Hopper small("hopper/small", TileSize::kSmall);
  static const Hopper medium("hopper/medium", TileSize::kMedium);
  static const Hopper large("hopper/large", TileSize::kLarge);
  static const Backend* const all[] = {&hopper, &portable, &small, &medium, &large};
  return all;
}

}  // namespace moesaic
