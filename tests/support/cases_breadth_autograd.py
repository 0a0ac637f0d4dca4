"""What autograd and `torch.optim` allow."""

import copy
import io

import torch
from torch import func, nn, optim
from torch.autograd import forward_ad
from torch.optim import lr_scheduler

from tests.support.scenarios import Manual
from tests.support.training import WIDTH, Case


class RetainedGraphAndChosenInputs(Manual):
    def training_step(self, batch):
        loss = self.over_ranks(self.loss, batch)
        self.manual_backward(loss, retain_graph=True, inputs=list(self.head.parameters()))
        (0.5 * loss).backward(retain_graph=True, inputs=[self.blocks[1][0].weight])
        self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()


class BackwardThatCreatesAGraph(Manual):
    def training_step(self, batch):
        self.manual_backward(self.over_ranks(self.loss, batch), create_graph=True)
        self.manual_backward(self.over_ranks(self.loss, batch + 50), create_graph=True)
        self.optimizers().step()
        self.optimizers().zero_grad()


class OptimizerInBackward(Manual):
    def configure_optimizers(self):
        optimizers = {param: self.optimizer([param]) for param in self.parameters()}

        def step(param):
            optimizers[param].step()
            optimizers[param].zero_grad()

        for param in self.parameters():
            param.register_post_accumulate_grad_hook(step)

    def features(self, x, batch=0, rank=0):
        return self.blocks[0](x) if rank == batch % 3 else super().features(x)

    def training_step(self, batch):
        self.over_ranks(self.loss, batch).backward()


class GradientHooks(Case):
    @classmethod
    def trainer_settings(cls):
        return {"accumulate_grad_batches": 2}

    def on_train_start(self):
        def clamp(param):
            param.grad.clamp_(-0.02, 0.02)

        self.handle = self.head.weight.register_post_accumulate_grad_hook(clamp)
        self.blocks[1].register_full_backward_hook(lambda _, inputs, outputs: (0.5 * inputs[0],))
        self.blocks[2].register_full_backward_pre_hook(lambda _, outputs: (2 * outputs[0],))

    def on_train_batch_end(self, outputs, batch, index):
        if batch == 3:
            self.handle.remove()


class FunctionTransforms(Case):
    def loss(self, batch, rank):
        x, y = self.data(batch, rank)
        mapped = func.vmap(self)(x)
        _, tangent = func.jvp(self, (x,), (torch.ones_like(x),))
        jacobian = func.jacrev(self)(x[0])
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(self(forward_ad.make_dual(x, x))).tangent
        return nn.functional.mse_loss(mapped, y) + sum(t.square().mean() for t in (tangent, jacobian, dual))


class TransformInsideABlock(Case):
    class Force(nn.Sequential):
        def forward(self, x):
            return func.grad(lambda x: nn.Sequential.forward(self, x).square().sum())(x)

    def build(self):
        self.blocks = nn.ModuleList(self.Force(*layer) for layer in self.blocks)

    def features(self, x, batch=0, rank=0):
        return super().features(0.2 * x)


class MetaLearning(Case):
    def loss(self, batch, rank):
        def loss_of(params, x, y):
            return nn.functional.mse_loss(func.functional_call(self, params, (x,)), y)

        params = dict(self.named_parameters())
        gradients = func.grad(loss_of)(params, *self.data(batch + 50, rank))
        return loss_of({k: p - 0.1 * gradients[k] for k, p in params.items()}, *self.data(batch, rank))


class PerSampleGradients(Case):
    def on_train_batch_end(self, *_):
        def loss_of(params, x):
            return func.functional_call(self, params, (x,)).square().mean()

        params = dict(self.named_parameters())
        gradients = func.vmap(func.grad(loss_of), (None, 0))(params, self.data(0, 0)[0])
        self.seen.append(gradients["blocks.1.0.weight"].detach())


class GradientsKeptWithoutAClone(Manual):
    def training_step(self, batch):
        self.manual_backward(self.over_ranks(self.loss, batch))
        first = [self.head.weight.grad, self.blocks[0][0].weight.grad.detach().view(-1)]
        self.zero_grad()
        self.manual_backward(self.over_ranks(self.loss, batch + 50))
        self.seen.append([gradient.clone() for gradient in first])
        self.optimizers().step()
        self.zero_grad()


class OneRankSkipsBackwardAndAllClipByHand(Manual):
    def training_step(self, batch):
        loss = self.over_ranks(lambda b, rank: None if rank == b % 3 else self.loss(b, rank), batch)
        if loss is not None:
            loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        self.optimizers().step()
        self.zero_grad()


class SharpnessAware(Manual):
    def training_step(self, batch):
        self.manual_backward(self.over_ranks(self.loss, batch))
        with torch.no_grad():
            norm = nn.utils.get_total_norm([param.grad for param in self.parameters()])
            climbs = [0.05 * param.grad / norm for param in self.parameters()]
            torch._foreach_add_(list(self.parameters()), climbs)
        self.zero_grad()
        self.manual_backward(self.over_ranks(self.loss, batch))
        for param, climb in zip(self.parameters(), climbs, strict=True):
            param.data = param.data - climb
        self.optimizers().step()
        self.zero_grad()


class SharpnessAwareWrapper(Manual):
    """As SAM is usually published: an optimizer that holds the real one and shares its groups."""

    class SAM(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.base = optim.SGD(self.param_groups, 0.05, momentum=0.9)
            self.param_groups = self.base.param_groups

        @torch.no_grad()
        def first_step(self):
            params = self.param_groups[0]["params"]
            norm = torch.stack([param.grad.norm() for param in params]).norm()
            for param in params:
                self.state[param]["before"] = param.data.clone()
                param.add_(0.05 * param.grad / norm)
            self.zero_grad()

        @torch.no_grad()
        def second_step(self):
            for param in self.param_groups[0]["params"]:
                param.data = self.state[param]["before"]
            self.base.step()
            self.zero_grad()

        def step(self, closure):
            self.first_step()
            with torch.enable_grad():
                closure()
            self.second_step()

    def optimizer(self, params):
        return self.SAM(params)

    def training_step(self, batch):
        self.manual_backward(self.over_ranks(self.loss, batch))
        if batch % 2:
            self.optimizers().step(lambda: self.manual_backward(self.over_ranks(self.loss, batch)))
            return
        self.optimizers().first_step()
        self.manual_backward(self.over_ranks(self.loss, batch))
        self.optimizers().second_step()


class OptimizerVariants(Manual):
    """Each on a layer of its own, under a scheduler."""

    batches = 4
    optimizers_of = (
        lambda p: optim.SGD(p, 0.05, momentum=0.9, dampening=0.1, fused=True),
        lambda p: optim.SGD(p, 0.01, momentum=0.9, maximize=True, foreach=True),
        lambda p: optim.Adam(p, torch.tensor(0.01), eps=0.01, amsgrad=True, fused=True),
        lambda p: optim.AdamW(p, torch.tensor(0.01), (torch.tensor(0.8), torch.tensor(0.9)), eps=0.01),
        lambda p: optim.Adagrad(p, initial_accumulator_value=0.1, fused=True),
        lambda p: optim.Adamax(p, eps=0.01, foreach=True, maximize=True),
        lambda p: optim.NAdam(p, eps=0.01, weight_decay=0.1, decoupled_weight_decay=True, foreach=True),
        lambda p: optim.RAdam(p, eps=0.01, foreach=True),
        lambda p: optim.Adadelta(p, foreach=True),
        lambda p: optim.RMSprop(p, 0.002, eps=0.01, centered=True, foreach=True),
        lambda p: optim.Rprop(p, foreach=True),
        lambda p: optim.ASGD(p, t0=1, foreach=True),
        lambda p: optim.Adafactor(p, foreach=True),
    )
    schedulers_of = (
        lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=10),
        lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.01, step_size_up=2),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 4),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 4),
        lambda o: lr_scheduler.StepLR(o, 2),
        lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
        lambda o: lr_scheduler.PolynomialLR(o),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
        lambda o: lr_scheduler.MultiplicativeLR(o, lambda _: 0.9),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.ConstantLR(o)], [2]),
        lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(o, 0.9)]),
        lambda o: optim.swa_utils.SWALR(o, 0.005),
        lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    )

    def build(self):
        super().build()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in self.optimizers_of)
        self.head.requires_grad_(False)

    def features(self, x, batch=0, rank=0):
        return sum(layer(x) for layer in self.blocks) / 4

    def configure_optimizers(self):
        made = [make(b.parameters()) for make, b in zip(self.optimizers_of, self.blocks, strict=True)]
        return made, [make(optimizer) for make, optimizer in zip(self.schedulers_of, made, strict=True)]

    def training_step(self, batch):
        self.manual_backward(self.over_ranks(self.loss, batch))
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
            optimizer.step()
            scheduler.step()
        self.zero_grad()


class ModuleAndOptimizerCopiedInMidRun(Case):
    def on_train_batch_end(self, outputs, batch, index):
        if batch not in (1, 3):
            return
        both = (self, self.trainer.optimizers[0])
        if batch == 1:
            module, optimizer = copy.deepcopy(both)
        else:
            torch.save(both, file := io.BytesIO())
            module, optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        optimizer.zero_grad()
        module(self.data(0, 0)[0]).square().mean().backward()
        optimizer.step()
        self.seen.append([param.detach() for param in module.parameters()])


class RolledBackToASnapshot(Case):
    def on_train_batch_end(self, outputs, batch, index):
        optimizer = self.trainer.optimizers[0]
        if batch == 1:
            self.snapshot = copy.deepcopy((self.state_dict(), optimizer.state_dict()))
        if batch == 3:
            self.load_state_dict(self.snapshot[0])
            optimizer.load_state_dict(self.snapshot[1])
        if batch == 4:
            optimizer.state.clear()


class AverageSwappedInThroughData(Case):
    def on_train_start(self):
        self.averages = [param.detach().clone() for param in self.parameters()]

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        trained = []
        for param, average in zip(self.parameters(), self.averages, strict=True):
            trained.append(param.data)
            param.data = average.lerp_(param, 0.3)
        self.seen.append(self.loss(0, 0))
        for param, values in zip(self.parameters(), trained, strict=True):
            param.data = values


class MomentumTeacher(Case):
    def build(self):
        self.teacher = copy.deepcopy(self.blocks[0]).requires_grad_(False)

    def features(self, x, batch=0, rank=0):
        return super().features(x) + self.teacher(x)

    def on_before_zero_grad(self, optimizer):
        for ours, theirs in zip(self.teacher.parameters(), self.blocks[0].parameters(), strict=True):
            ours.data = 0.7 * ours.data + 0.3 * theirs.data

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.blocks[1].parameters()), 0.1)


class TensorsLeaveTorch(Case):
    """The ways in which loggers and debugging code get at weights and gradients."""

    batches = 2

    def on_before_optimizer_step(self, optimizer):
        weight = self.blocks[1][0].weight
        for tensor in (weight, weight.grad):
            torch.save(tensor, file := io.BytesIO())
            self.seen += [
                torch.load(io.BytesIO(file.getvalue()), weights_only=False).detach(),
                copy.deepcopy(tensor).detach(),
                torch.tensor(tensor.detach().cpu().numpy()),
                torch.tensor(tensor.tolist()),
                torch.stack(list(tensor)).detach(),
                torch.tensor(float(f"{tensor[0, 0]:.8f}")),
                "nan" in repr(tensor),
            ]
        self.seen.append(torch.tensor(weight.grad.cpu().numpy()))
        self.to(self.device, self.dtype)

    def on_train_batch_end(self, *_):
        vector = nn.utils.parameters_to_vector(self.parameters()).detach()
        nn.utils.vector_to_parameters(0.9 * vector, self.parameters())


CASES = [
    RetainedGraphAndChosenInputs,
    BackwardThatCreatesAGraph,
    OptimizerInBackward,
    GradientHooks,
    FunctionTransforms,
    TransformInsideABlock,
    MetaLearning,
    PerSampleGradients,
    GradientsKeptWithoutAClone,
    OneRankSkipsBackwardAndAllClipByHand,
    SharpnessAware,
    SharpnessAwareWrapper,
    OptimizerVariants,
    ModuleAndOptimizerCopiedInMidRun,
    RolledBackToASnapshot,
    MomentumTeacher,
    TensorsLeaveTorch,
    AverageSwappedInThroughData,
]
