from rollmill import Environment, find_number


class Maths(Environment):
    def extract(self, reply):
        return find_number(reply)

    def score(self, task, answer):
        return float(answer == find_number(str(task.target["answer"])))
