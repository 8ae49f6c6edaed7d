// Frames and packets come from outside. Whatever their bytes, they give an error or sound rows.

#include <cstring>

#include "core/update.h"
#include "tests/support.h"

namespace embedvar::testing {
namespace {

class DamageTest : public ::testing::Test {
 protected:
  DamageTest() {
    const Keys keys = HostileKeys(12);
    Train(&source_, keys, Read(source_, keys));
  }

  Table source_{"source", {2, 0, true, {1, 2}}}, target_{"target", RandomOrigin(2)};
};

TEST_F(DamageTest, EveryFlippedBitAndEveryCutIsFound) {
  for (std::string frame : Frames(source_)) {
    for (size_t bit = 0; bit < 8 * frame.size(); ++bit) {
      frame[bit / 8] ^= 1 << bit % 8;
      EXPECT_THROW(Frame(frame, PlainChecksum), Error);
      frame[bit / 8] ^= 1 << bit % 8;
      EXPECT_THROW(Frame(std::string_view(frame).substr(0, bit / 8), PlainChecksum), Error);
    }
  }
}

TEST_F(DamageTest, AFieldThatLiesUnderARightChecksumReadsNothingOutsideTheFrame) {
  const std::vector<std::string> sound = Frames(source_);
  size_t refused = 0;
  for (size_t number = 0; number < sound.size(); ++number) {
    const size_t size = sound[number].size() - 8;
    for (size_t offset = 0; offset < size; offset += 8) {
      for (uint64_t lie : {0ul, 3ul, 1ul << 32, 1ul << 61, 1ul << 63, ~0ul}) {
        std::vector<std::string> frames = sound;
        char* bytes = frames[number].data();
        std::memcpy(bytes + offset, &lie, 8);
        const uint64_t checksum = PlainChecksum(bytes, size);
        std::memcpy(bytes + size, &checksum, 8);
        try {
          Restore(&target_, frames);
          EXPECT_LE(ContentsOf(target_).size(), 12u);
        } catch (const Error&) {
          ++refused;
        }
      }
    }
  }
  EXPECT_GT(refused, 50u);
}

TEST_F(DamageTest, AMissingRepeatedOrForeignFrameLeavesATableThatRefusesUse) {
  const std::vector<std::string> sound = Frames(source_, 100), foreign = Frames(source_, 100);
  ASSERT_GT(sound.size(), 4u);
  for (size_t number = 1; number < sound.size(); ++number) {
    std::vector<std::string> missing = sound, repeated = sound, mixed = sound;
    missing.erase(missing.begin() + number);
    repeated.insert(repeated.begin() + number, sound[number]);
    mixed[number] = foreign[number];
    for (const auto& frames : {missing, repeated, mixed}) {
      EXPECT_THROW(Restore(&target_, frames), Error);
      EXPECT_THROW(Read(target_, {1}), Error);
    }
  }
  Restore(&target_, sound);
  EXPECT_TRUE(ContentsOf(target_) == ContentsOf(source_));
}

TEST_F(DamageTest, ADamagedPacketNeverTrainsAnotherKey) {
  const Keys keys = HostileKeys(12);
  const Floats sound = PacketOf(keys, Floats(24, 1), 2);
  for (size_t i = 0; i < sound.size(); ++i) {
    for (float lie : {0.0f, 1.0f, -1e30f, 1e-14f, NAN, INFINITY}) {
      Floats packet = sound;
      packet[i] = lie;
      std::vector<TableStep> steps = {{&source_, packet.data(), packet.size() / kPacketWidth}};
      try {
        ApplyStep(Adagrad(), &steps, {});
      } catch (const Error& error) {
        EXPECT_EQ(error.fault(), Fault::kBadInput);
      }
      ASSERT_EQ(source_.size(), keys.size());
    }
  }
}

}  // namespace
}  // namespace embedvar::testing
