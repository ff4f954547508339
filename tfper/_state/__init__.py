"""What trees and buffers share: nodes, their placement on devices, and checkpoints."""
